/** The page's half of link.py. It leaves itself where output.js looks for it. */
export default {
  initialize({ model }) {
    const identity = model.get("identity");
    const manager = model.widget_manager;
    const links = (window.ortlabLinks ??= new Map());
    const waiting = new Map();
    const kernel = manager?.kernel; // JupyterLab's manager has it
    let wholeModel = null;
    Promise.resolve(manager?.get_model?.(identity)).then((found) => (wholeModel = found), () => {});
    model.on("msg:custom", ({ number, result, error }) => {
      const question = waiting.get(number);
      waiting.delete(number);
      if (error) question?.reject(new Error(error));
      else question?.resolve(result);
    });
    links.set(identity, {
      model,
      get isAlive() {
        return wholeModel?.comm_live !== false && !kernel?.isDisposed && kernel?.status !== "dead";
      },
      ask(action, ...values) {
        const number = Math.random(); // other pages may be asking too
        model.send({ number, action, arguments: values });
        return new Promise((resolve, reject) => waiting.set(number, { resolve, reject }));
      },
    });
    window.dispatchEvent(new Event(`ortlab-link-${identity}`));
    return () => links.delete(identity);
  },

  render({ model, el }) {
    el.append(document.createRange().createContextualFragment(model.get("markup")));
  },
};
