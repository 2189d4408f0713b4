/** Finds modules and nodes by name, visible or not, from top to bottom. A module that matches hides the matches inside it. */
function search(tree, query) {
  const text = query.trim().toLowerCase();
  const has = (...names) => names.join(" ").toLowerCase().includes(text);
  const matchesIn = (parent) =>
    parent.children.flatMap((item) => {
      if (item.isLeaf) {
        const node = item.nodes.find((each) => has(...searchWords(each)));
        return node ? [{ item, node }] : [];
      }
      return item.kind === "module" && has(item.module, tree.classOf(item)) ? [{ item: item.shown }] : matchesIn(item);
    });
  return text ? matchesIn(tree.root) : [];
}

function searchWords(node) {
  const kinds = [node.runs_in !== "ort" && kindOf(node), node.recomputed && "recomputed", node.is_frozen && "frozen"];
  return present(node.op, wholeOperator(node), node.torch_op, node.provider, ...kinds, isDamaged(node) && nonfiniteName([node]));
}
