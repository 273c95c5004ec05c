// For a task that supplies no view of its own.
function makeView(model) {
  const show = (answer) => [element("pre", {}, JSON.stringify(answer, null, 2))];
  return {about: `A model for ${model.task}.`, action: "Predict", show};
}
