// A list of rows is narrowed by its search box and, for the errors, by a class, a pair or a label.
function listOf(section) {
  const input = section.querySelector("input[type=search]");
  const cases = [...section.querySelectorAll(".case")];
  const bar = section.querySelector(".filter");
  let filter = null, texts = null;

  const number = (count) => count.toLocaleString("en-US");
  const rows = (count) => `${number(count)} row${count === 1 ? "" : "s"}`;
  const matches = ({ dataset: own }) =>
    ["true", "found"].every((key) => filter[key] === undefined || filter[key] === own[key]) &&
    (filter.wrong === undefined || (own.wrong ?? "").split(" ").includes(filter.wrong));

  // `filter.rows` counts all the wrong rows that it describes, kept or not, if that is known.
  function counted(kept) {
    if (filter.note) return filter.note;
    const all = Number(section.dataset.wrong);
    if (filter.rows === undefined && cases.length < all) {
      return kept ? `${number(kept)} of the ${rows(cases.length)} that the run kept.` : "The run kept no such rows.";
    }
    const total = Number(filter.rows ?? kept);
    if (!total) return "No errors.";
    if (!kept) return `${rows(total)}, but the run kept none as an example.`;
    return kept < total ? `${number(kept)} of ${rows(total)}; the run kept only the worst.` : `${rows(total)}.`;
  }

  function show() {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (words.length) texts ??= new Map(cases.map((one) => [one, one.textContent.toLowerCase()]));
    const kept = filter ? cases.filter(matches) : cases;
    const shown = new Set(kept.filter((one) => words.every((word) => texts.get(one).includes(word))));
    for (const one of cases) one.hidden = !shown.has(one);
    section.querySelector("output").textContent = `${number(shown.size)} shown`;
    section.querySelector(".cases").scrollTop = 0;
    if (!bar) return;
    bar.hidden = !filter;
    if (!filter) return;
    bar.querySelector("b").textContent = filter.title;
    bar.querySelector("span").textContent = counted(kept.length);
  }

  input.addEventListener("input", show);
  bar?.querySelector("button").addEventListener("click", clear);
  section.addEventListener("keydown", (event) => event.key === "Escape" && filter && clear());

  // The reader goes back to where they came from.
  function clear() {
    const { origin } = filter;
    filter = null;
    show();
    origin.focus();
  }

  return function narrow(wanted) {
    filter = wanted;
    input.value = "";
    show();
    bar.focus({ preventScroll: true });
    section.scrollIntoView();
  };
}

const lists = new Map(
  [...document.querySelectorAll("section:has(> .cases)")].map((section) => [section.id, listOf(section)]),
);
const showErrors = lists.get("errors");
document.addEventListener("click", ({ target }) => {
  const origin = target.closest("button.pick");
  if (origin) showErrors({ ...origin.dataset, title: origin.title, origin });
});
