/** Puts Netron, with an exported file, into `holder`. It follows netron.js. */
async function showExported(holder, pack) {
  const decoded = (text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  const unzipped = new Blob([decoded(pack)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { files, model, name } = await new Response(unzipped).json();
  const frame = Object.assign(document.createElement("iframe"), { title: "Netron" });
  frame.setAttribute("sandbox", "allow-scripts allow-downloads");
  frame.style.cssText = "width:100%;height:480px;box-sizing:border-box;border:1px solid #8884;border-radius:8px";
  frame.srcdoc = netronPage(files, document.body.dataset.jpThemeLight === "false");
  frame.addEventListener("load", () => frame.contentWindow.postMessage({ files, model: decoded(model), name }, "*"));
  window.addEventListener("message", ({ source, data }) => {
    if (source && source === frame.contentWindow && data.failure) holder.textContent = `Netron could not start: ${data.failure}`;
  });
  holder.replaceChildren(frame);
}
