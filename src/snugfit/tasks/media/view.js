// The served page's view of the tasks that read images or audio. See serving/static/page.js.
const TOP_LABELS = 5;

function makeView(model) {
  const hears = !model.task.startsWith("image");
  const shown = (uri) => hears ? element("audio", {src: uri, controls: true}) : element("img", {src: uri, alt: "Your image"});
  const view = (about, action, show) => ({
    about, action, accept: hears ? "audio/*" : "image/*", fields: [], examples: [],
    show: (answer, [uri]) => [shown(uri), ...show(answer)],
  });
  const ranked = (rows) => bars(rows.slice(0, Math.max(TOP_LABELS, rows.findLastIndex((row) => row.chosen) + 1)));
  const likeliest = (rows) => ranked(rows.map((row, place) => ({...row, chosen: place === 0})));
  const numbers = (rows) => rows.map(({label, score}) => paragraph("headline", `${label}: ${Number(score.toPrecision(4))}`));

  async function ask([url, text], signal) {
    const content = [{type: "image_url", image_url: {url}}, {type: "text", text}];
    const body = {messages: [{role: "user", content}], max_tokens: maxNewTokens()};
    const answer = await (await call("v1/chat/completions", body, signal)).json().catch(unreachable);
    find("#result").replaceChildren(shown(url), paragraph("text", answer.choices[0].message.content));
    showRaw("v1/chat/completions", body, answer);
  }

  return {
    "image-classification": view("Image classification: the most likely labels.", "Classify", likeliest),
    "image-multi-label": view("Multi-label image classification: every label that applies.", "Classify", ranked),
    "image-regression": view("Image regression: a number for the image.", "Predict", numbers),
    "audio-classification": view("Audio classification: the most likely labels.", "Classify", likeliest),
    "speech-recognition": view("Speech recognition: the words in a clip.", "Transcribe", ({text}) => [paragraph("text", text)]),
    "image-chat": {...view("Chat with images: ask about an image.", "Ask"), fields: ["Question"], generates: true, ask},
  }[model.task];
}
