// The served page's view of chat, text generation and masked words. See serving/static/page.js.
const CUT = "Cut off at the token limit. Raise Max new tokens for a longer answer.";

function makeView(model) {
  if (model.task === "masked-lm") return maskView(model.mask_token);
  if (model.takes_messages) {
    const examples = [["What can you help me with?"], ["Explain in one sentence why the sky is blue."], ["Write a short thank-you note."]];
    return {about: "Chat: the model sees the whole conversation.", action: "Send", generates: true, examples, chat: conversation()};
  }
  const continues = model.task === "causal-lm" && model.inputs.length === 1;
  return {
    about: continues ? "Text generation: the model continues your text." : "Text generation: the model writes a text for yours.",
    action: "Generate",
    generates: true,
    examples: continues ? [["The first thing to know is"], ["On Monday morning,"], ["In short,"]] : undefined,
    show: ({generated_text: text, finish_reason: reason}) => [
      text ? paragraph("text", text) : paragraph("quiet", "The model generated no text."),
      ...(reason === "length" ? [paragraph("notice", CUT)] : []),
    ],
  };
}

function maskView(mask) {
  return {
    about: `Masked language modelling: the most likely tokens for each ${mask}.`,
    action: "Fill in",
    examples: [[`The weather is ${mask} today.`], [`Please ${mask} the form and send it back.`], [`Paris is the ${mask} of France.`]],
    refuse: ([text]) => text.includes(mask) ? null : `Put ${mask} in the text, where the model should fill in a token.`,
    show(answer) {
      const masks = answer.length && !Array.isArray(answer[0]) ? [answer] : answer;
      return masks.flatMap((tokens, number) => [
        paragraph("headline", masks.length > 1 ? `Mask ${number + 1}` : "Most likely tokens"),
        ...bars(tokens.map(({token_str: label, score}, place) => ({label, score, chosen: place === 0}))),
      ]);
    },
  };
}

/** The choices of a stream of server-sent events. */
async function* choicesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read().catch(unreachable)).done;) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield* JSON.parse(event.slice("data: ".length)).choices;
    }
  }
  throw new Error(UNREACHABLE);
}

function conversation() {
  let messages = [];
  const addTurn = (role, text) => find("#transcript").appendChild(element("div", {className: `turn ${role}`}, paragraph("text", text)));

  async function send(text, signal) {
    const history = messages, box = find("textarea"), question = {role: "user", content: text};
    const body = {messages: [...history, question], max_tokens: maxNewTokens()};
    const asked = addTurn("user", text), answered = addTurn("assistant", "…");
    const message = {role: "assistant", content: ""};
    let reason = null;
    box.value = "";
    answered.scrollIntoView({block: "nearest"});
    try {
      for await (const choice of choicesOf(await call("v1/chat/completions", {...body, stream: true}, signal))) {
        const isFollowed = answered.getBoundingClientRect().bottom < innerHeight;
        answered.firstChild.textContent = message.content += choice.delta.content ?? "";
        reason = choice.finish_reason;
        if (isFollowed) answered.scrollIntoView({block: "nearest"});
      }
      showRaw("v1/chat/completions", body, {choices: [{index: 0, message, finish_reason: reason}]});
    } finally {
      if (reason || message.content) {
        history.push(question, message);
        const mark = {stop: null, length: CUT, null: signal.aborted ? "Stopped." : "Cut off: the connection was lost."}[reason];
        if (mark) answered.append(paragraph("notice", mark));
      } else if (history === messages) {
        // No answer began, so the message goes back to the box and the turns still alternate.
        asked.remove();
        answered.remove();
        box.value ||= text;
      }
    }
  }

  function clear() {
    messages = [];
    find("#transcript").replaceChildren();
  }

  return {send, clear};
}
