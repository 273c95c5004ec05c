// The served page's view of classification, multi-label and regression. See serving/static/page.js.
const TOP_LABELS = 5;

function ranked(rows) {
  const shown = Math.max(TOP_LABELS, rows.findLastIndex((row) => row.chosen) + 1);
  const others = rows.length > shown ? [paragraph("quiet", `The top ${shown} of ${rows.length} labels.`)] : [];
  return [...bars(rows.slice(0, shown)), ...others];
}

function makeView(model) {
  const number = (value) => value.toLocaleString("en", Math.abs(value) < 1000 ? {maximumSignificantDigits: 4} : {maximumFractionDigits: 0});
  return {
    "classification": {
      about: "Text classification: the most likely labels.",
      action: "Classify",
      show: (rows) => ranked(rows.map((row, place) => ({...row, chosen: place === 0}))),
    },
    "multi-label": {
      about: "Multi-label classification: every label that applies.",
      action: "Classify",
      show(rows) {
        const chosen = rows.filter((row) => row.chosen).map((row) => row.label);
        return [paragraph("headline", chosen.join(", ") || "No label applies."), ...ranked(rows)];
      },
    },
    "regression": {
      about: "Regression: a number for the text.",
      action: "Predict",
      show: (rows) => rows.map(({label, score}) => paragraph("headline", `${label}: ${number(score)}`)),
    },
  }[model.task];
}
