// The served page's view of a reward model. See serving/static/page.js.
function makeView() {
  return {
    about: "Reward model: how good the answer is for the prompt. Only the difference between two scores has a meaning.",
    action: "Score",
    examples: [
      ["Where is my order?", "I am sorry for the wait. It left our warehouse today."],
      ["Where is my order?", "No idea."],
    ],
    show: ({score}) => [paragraph("headline", `score: ${score.toLocaleString("en", {maximumSignificantDigits: 4})}`)],
  };
}
