/** Netron in a sandboxed frame that can reach no host: its files arrive from the kernel with the model. */
const NETRON_POLICY = "default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; img-src data: blob:";

/** Runs inside the frame, so it can use nothing else of this module. */
function startNetron() {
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
      const wanted = node && view.activeTarget?.nodes.find((candidate) => candidate.name === node);
      if (wanted) view.target.scrollTo(view.target.select([wanted]), "instant");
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

class NetronPane {
  constructor(root, ask, notify, signal) {
    const find = (selector) => root.querySelector(selector);
    Object.assign(this, { root, ask, holder: find(".og-netron-frame"), regions: find(".og-regions"), stages: find(".og-stages") });
    this.regions.addEventListener("change", () => this.request(this.regions.value, this.shown.stage));
    this.stages.addEventListener("click", ({ target }) => target.value && this.request(this.shown.region, target.value));
    find(".og-download").addEventListener("click", () => download(this.name, new Blob([this.model])));
    const listen = ({ source, data }) => {
      if (!source || source !== this.holder.firstChild?.contentWindow) return;
      if (data.selected) ask("netronSelect", this.shown.region, data.selected);
      if (data.failure) notify(`Netron could not start: ${data.failure}`);
    };
    window.addEventListener("message", listen, { signal });
  }

  get isOpen() {
    return this.root.classList.contains("og-in-netron");
  }

  request(region = null, stage = null) {
    this.isWaiting = true;
    this.ask("netron", region, stage);
  }

  open(shown, [files, model]) {
    if (!this.isWaiting) return; // another view of the same widget asked
    const name = `${shown.region}.${shown.stage}.onnx`.replace(/[^\w.-]/g, "_");
    Object.assign(this, { shown, name, isWaiting: false, files: JSON.parse(new TextDecoder().decode(files)) });
    this.model = new Uint8Array(model.buffer, model.byteOffset, model.byteLength).slice();
    const options = shown.regions.map(([key, module], index) => new Option(`${index + 1}. ${module}`, key));
    this.regions.replaceChildren(...options);
    this.regions.value = shown.region;
    for (const button of this.stages.children) {
      button.disabled = !shown.stages.includes(button.value);
      button.setAttribute("aria-pressed", button.value === shown.stage);
    }
    this.root.classList.add("og-in-netron");
    this.load();
  }

  load() {
    const frame = Object.assign(document.createElement("iframe"), { title: "Netron" });
    frame.setAttribute("sandbox", "allow-scripts allow-downloads");
    frame.srcdoc = netronPage(this.files, this.root.classList.contains("og-dark"));
    const { files, model, name, shown } = this;
    frame.addEventListener("load", () => frame.contentWindow.postMessage({ files, model, name, node: shown.node }, "*"));
    this.holder.replaceChildren(frame);
  }

  close() {
    this.root.classList.remove("og-in-netron");
    this.holder.replaceChildren();
  }
}

function download(name, blob) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(blob) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10_000);
}
