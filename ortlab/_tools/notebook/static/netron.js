/** Netron in a sandboxed frame that can reach no host: its files come from the kernel, or from the output if they were asked for. */
const NETRON_POLICY = "default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; img-src data: blob:";

/** Undoes `packed` of outputs.py. It stands here since an exported file's output has only this script. */
const unpacked = (packed) => new Response(new Blob([bytesOf(packed)]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
const bytesOf = (base64) => Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));

/** Runs inside the frame, so it can use nothing else of this module. */
function startNetron() {
  const closeOnEscape = ({ key, target }) => key === "Escape" && target.tagName !== "INPUT" && parent.postMessage({ closed: true }, "*");
  window.addEventListener("keydown", closeOnEscape, true);
  window.addEventListener("message", async ({ source, data: { files, model, name, node } }) => {
    if (source !== parent) return;
    try {
      const imports = {};
      for (const [file, code] of Object.entries(files).filter(([file]) => file.endsWith(".js"))) {
        const relinked = code.replace(/(from |import\()'\.\//g, "$1'netron/");
        imports[`netron/${file}`] = URL.createObjectURL(new Blob([relinked], { type: "text/javascript" }));
      }
      const map = Object.assign(document.createElement("script"), { type: "importmap" });
      map.textContent = JSON.stringify({ imports });
      document.head.append(map);
      const [{ Host }, { View }] = await Promise.all([import("netron/browser.js"), import("netron/view.js")]);

      class OfflineHost extends Host {
        async view(view) { this._view = view; } // Netron's own asks outside hosts about consent, and starts telemetry
        async start() {}
        event() {}
        exception() {}
        openURL() {}
        environment(key) { return key === "serial" || super.environment(key); }
        async require(id) { return import(`netron/${id.replace("./", "")}.js`); }
        async asset(file) { return files[file]; }
      }
      class LinkedView extends View {
        showNodeProperties(shown, ...rest) {
          super.showNodeProperties(shown, ...rest);
          if (shown?.name) parent.postMessage({ selected: shown.name }, "*");
        }
      }
      const host = new OfflineHost();
      const view = new LinkedView(host);
      await view.start();
      const file = new File([model], name);
      await host._open(file, [file]);
      // Left alone, Netron opens on the inputs, which lie far apart.
      const nodes = view.activeTarget?.nodes ?? [];
      const wanted = node && nodes.find((candidate) => candidate.name === node);
      const central = wanted || nodes.find(({ type }) => /Gemm|MatMul|Conv/.test(type.name)) || nodes[0];
      if (view.target) view.target.zoom = 1.25; // its smallest text has 9 px
      if (central) view.target.scrollTo(view.target.select([central]), "instant");
      if (central && !wanted) view.target.select(null);
    } catch (error) {
      parent.postMessage({ failure: String(error) }, "*");
    }
  });
}

function netronPage(files, isDark) {
  const page = new DOMParser().parseFromString(files["index.html"], "text/html");
  for (const element of page.querySelectorAll("script, link, meta[http-equiv]")) element.remove();
  const add = (name, properties) => Object.assign(page.createElement(name), properties);
  page.head.prepend(
    add("meta", { httpEquiv: "Content-Security-Policy", content: NETRON_POLICY }),
    add("style", { textContent: files["grapher.css"] }),
    add("script", { textContent: `(${startNetron})()` }),
  );
  const html = `<!DOCTYPE html>${page.documentElement.outerHTML}`;
  return html.replaceAll("(prefers-color-scheme: dark)", isDark ? "all" : "not all");
}

/** A frame that shows `content`: Netron's `files`, and a `model` with its `name` and perhaps the `node` to open at. */
function netronFrame(content, isDark) {
  const frame = Object.assign(document.createElement("iframe"), { title: "Netron" });
  frame.setAttribute("sandbox", "allow-scripts allow-downloads");
  frame.srcdoc = netronPage(content.files, isDark);
  frame.addEventListener("load", () => frame.contentWindow.postMessage(content, "*"));
  return frame;
}

/** Puts Netron, with an exported file, into `holder`. */
async function showExported(holder, pack) {
  const { files, model, name } = await unpacked(pack);
  const frame = netronFrame({ files, model: bytesOf(model), name }, document.body.dataset.jpThemeLight === "false");
  frame.style.cssText = "width:100%;height:480px;box-sizing:border-box;border:1px solid #8884;border-radius:8px";
  window.addEventListener("message", ({ source, data }) => {
    if (source && source === frame.contentWindow && data.failure) holder.textContent = `Netron could not start: ${data.failure}`;
  });
  holder.replaceChildren(frame);
}
