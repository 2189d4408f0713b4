/** Puts Netron, with an exported file, into `holder`. It follows netron.js. */
async function showExported(holder, pack) {
  const decoded = (text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  const unzipped = new Blob([decoded(pack)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { files, model, name } = await new Response(unzipped).json();
  const frame = netronFrame({ files, model: decoded(model), name }, document.body.dataset.jpThemeLight === "false");
  frame.style.cssText = "width:100%;height:480px;box-sizing:border-box;border:1px solid #8884;border-radius:8px";
  window.addEventListener("message", ({ source, data }) => {
    if (source && source === frame.contentWindow && data.failure) holder.textContent = `Netron could not start: ${data.failure}`;
  });
  holder.replaceChildren(frame);
}
