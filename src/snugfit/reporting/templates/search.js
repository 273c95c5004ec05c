for (const input of document.querySelectorAll("input[type=search]")) {
  const section = input.closest("section");
  const cases = [...section.querySelectorAll(".case")];
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().split(/\s+/);
    for (const one of cases) one.hidden = !words.every((word) => one.textContent.toLowerCase().includes(word));
    section.querySelector("output").textContent = `${cases.filter((one) => !one.hidden).length} shown`;
  });
}
