// The served page's view of tagging and extractive question answering. See serving/static/page.js.
const PASSAGE = "The Danube rises in the Black Forest and flows east for about 2,850 km. It ends in the Black Sea.";

function makeView(model) {
  return {
    "tagging": {
      about: "Named entity recognition: spans marked in the text.",
      action: "Find entities",
      examples: [
        ["Marie Curie moved from Warsaw to Paris in 1891."],
        ["The United Nations meets in Geneva on Monday."],
        ["Please send two laptops to our office in Nairobi."],
      ],
      show(entities, [text]) {
        const count = entities.length === 1 ? "1 entity found." : `${entities.length} entities found.`;
        const spans = entities.map((entity) => ({...entity, label: entity.entity_group}));
        return [paragraph("headline", entities.length ? count : "None found."), marked(text, spans)];
      },
    },
    "extractive-qa": {
      about: "Question answering: the answer marked in its passage.",
      action: "Find the answer",
      examples: ["Where does the Danube rise?", "How long is it?", "Where does it end?"].map((asked) => [asked, PASSAGE]),
      refuse: (texts) => texts.every((text) => text.trim()) ? null : "Type both a question and a passage.",
      show(found, [, passage]) {
        if (!found.answer) return [paragraph("headline", "No answer found in the passage."), marked(passage, [])];
        return [...bars([{label: found.answer, score: found.score, chosen: true}]), marked(passage, [found])];
      },
    },
  }[model.task];
}
