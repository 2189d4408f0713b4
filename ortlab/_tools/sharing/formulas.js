/** Runs MathJax in QuickJS, set up as in JupyterLab. Python provides `read`, which gives the text of its files. */
const load = (path) => void (0, eval)(read(path));

globalThis.MathJax = {
  loader: {
    load: ["adaptors/liteDOM", "input/tex-full", "output/svg", "ui/safe", "a11y/assistive-mml"],
    paths: { mathjax: "es5" },
    require: load,
  },
  tex: { inlineMath: [["$", "$"], ["\\(", "\\)"]] },
  svg: { fontCache: "global" },
  startup: {
    typeset: false,
    ready() {
      // A \require of a package that does not exist must spoil its own formula only.
      const packages = [...MathJax._.input.tex.AllPackages.AllPackages, "physics", "colorv2"];
      MathJax.config.tex.require = { defaultAllow: false, allow: Object.fromEntries(packages.map((name) => [name, true])) };
      // This filter of links and styles switches itself on only in a browser.
      MathJax.startup.extendHandler(MathJax._.ui.safe.SafeHandler.SafeHandler);
      MathJax.startup.defaultReady();
    },
  },
};

/** All texts are set as one document, since a macro or a label holds beyond its cell. */
function typeset(texts) {
  const { adaptor, document } = MathJax.startup;
  const body = adaptor.body(document.document);
  const parts = texts.map((text) => adaptor.append(body, adaptor.node("p", {}, [adaptor.text(text)])));
  MathJax.typeset();
  for (const { typesetRoot, display } of document.math) if (display === false) scrollIfLong(typesetRoot, adaptor);
  return {
    parts: parts.map((part) => adaptor.innerHTML(part)),
    shared: [MathJax.svgStylesheet(), adaptor.lastChild(body)].map((node) => adaptor.outerHTML(node)).join(""), // and the glyphs
    problems: [...document.math].flatMap(problemsOf),
  };
}

/** A formula is one picture, which cannot wrap on a phone. A short one is left alone, since scrolling clips it. */
function scrollIfLong(formula, adaptor) {
  const exes = parseFloat(adaptor.getAttribute(adaptor.firstChild(formula), "width"));
  if (exes < 25) return;
  const holder = adaptor.node("span", { class: "ortlab-long-formula" });
  adaptor.replace(holder, formula);
  adaptor.append(holder, formula);
}

function problemsOf({ root, math }) {
  const problems = [];
  root?.walkTree((node) => {
    const error = node.attributes?.get("data-mjx-error") ?? node.attributes?.get("data-mjx-message");
    if (error) problems.push(`MathJax cannot set ${math.trim().replace(/\s+/g, " ").slice(0, 70)}: ${error}`);
    const isRed = node.isKind("mtext") && node.attributes.getExplicit("mathcolor") === "red";
    if (isRed && node.getText().startsWith("\\")) problems.push(`the TeX command ${node.getText()} is not known`);
  });
  return problems;
}

load("es5/startup.js");
