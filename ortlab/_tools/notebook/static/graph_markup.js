/** What stands around a graph's picture. A button with `data-press` does what that key does. */
const icon = (outline) => `<svg viewBox="0 0 16 16" width="14" height="14" aria-hidden="true"><path d="${outline}"/></svg>`;
const GRAPH_SKELETON = `
  <div class="og-head">
    <div class="og-names"><b class="og-model"></b><span class="og-summary"></span></div>
    <div class="og-tools og-graph-tools">
      <label class="og-search"><input type="search" placeholder="Search" aria-label="Search modules and operators"><span></span></label>
      <div class="og-group og-colors" role="group" aria-label="Colour by">
        <button value="engine" title="Colour by where it ran">Engine</button>
        <button value="stash" title="Colour by bytes kept for backward">Stash</button>
        <button value="time" title="Colour by time, measured by ORT's profiler">Time</button>
        <button value="activation" title="Colour by the size (RMS) of each output">Activation</button>
        <button value="gradient" title="Colour by the size (RMS) of each gradient">Gradient</button>
      </div>
      <div class="og-group og-zoom">
        <button data-press="-" title="Zoom out (-)">${icon("M3 8h10")}</button>
        <button data-press="+" title="Zoom in (+)">${icon("M3 8h10M8 3v10")}</button>
        <button data-press="f" title="Fit (F)">${icon("M2 6V2h4M10 2h4v4M14 10v4h-4M6 14H2v-4")}</button>
        <button data-press="r" title="Back to the first view (R)">${icon("M2 8l6-6 6 6M4 6.5V14h8V6.5")}</button>
      </div>
      <button class="og-open-netron" data-press="n" title="Open the selected region in Netron (N)">Netron</button>
    </div>
    <div class="og-tools og-netron-tools">
      <select class="og-regions" aria-label="Region"></select>
      <div class="og-group og-stages" role="group" aria-label="Stage">
        <button value="exported">Exported</button><button value="gradient">With gradient</button>
        <button value="optimized">Optimized</button><button value="forward">Forward</button>
        <button value="backward">Backward</button>
      </div>
      <button class="og-download">Save .onnx</button>
      <button class="og-close-netron" data-press="n" title="Esc">Back to graph</button>
    </div>
  </div>
  <div class="og-notices"></div>
  <div class="og-main">
    <div class="og-canvas" tabindex="0" role="application" aria-label="Graph of the step. Arrow keys move, Enter expands.">
      <svg><g></g></svg>
    </div>
    <div class="og-details" aria-live="polite"><button class="og-deselect" data-press="Escape" aria-label="Close the details">×</button><div></div></div>
    <div class="og-netron-frame"></div>
    <div class="og-toast" role="alert" hidden></div>
  </div>
  <div class="og-foot">
    <div class="og-legend"></div>
    <span>Click to expand · drag to pan · Ctrl+wheel to zoom</span>
  </div>`;
