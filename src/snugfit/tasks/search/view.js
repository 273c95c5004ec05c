// The served page's view of embedding and reranking. See serving/static/page.js.
const SHOWN_DIMENSIONS = 8;

function makeView(model) {
  const number = (value) => value.toLocaleString("en", {maximumSignificantDigits: 4});
  return {
    "embedding": {
      about: "Embedding: a vector for the text, which lies near those of similar texts.",
      action: "Embed",
      show: (vector) => [
        paragraph("headline", `${vector.length} dimensions`),
        paragraph("quiet", vector.slice(0, SHOWN_DIMENSIONS).map(number).join(", ") + (vector.length > SHOWN_DIMENSIONS ? ", …" : "")),
      ],
    },
    "reranking": {
      about: "Reranking: how well the document answers the query. Higher is better.",
      action: "Score",
      examples: [
        ["When is the next payment due?", "Invoices are due on the first day of each month."],
        ["Where is my order?", "Invoices are due on the first day of each month."],
      ],
      show: ({score}) => [paragraph("headline", `score: ${number(score)}`)],
    },
  }[model.task];
}
