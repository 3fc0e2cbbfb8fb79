// Every row is in the page already. This only chooses which to show, a page at a time.
for (const section of document.querySelectorAll("[data-page]")) {
  const [words, kind, status, more] = ["input", "select", "[role=status]", "button"].map((name) =>
    section.querySelector(name),
  );
  const rows = [...section.querySelector(".list").children];
  const page = Number(section.dataset.page);
  let texts, most = page;
  const show = () => {
    const wanted = words.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (wanted.length) texts ??= rows.map((row) => row.textContent.toLowerCase());
    let found = 0;
    rows.forEach((row, place) => {
      const fits =
        (!kind.value || row.dataset.kind === kind.value) &&
        wanted.every((word) => texts[place].includes(word));
      const hidden = !(fits && ++found <= most);
      if (row.hidden !== hidden) row.hidden = hidden;
    });
    status.textContent = `${Math.min(found, most).toLocaleString("en")} of ${found.toLocaleString("en")}`;
    more.hidden = found <= most;
  };
  words.oninput = kind.oninput = () => ((most = page), show());
  more.onclick = () => ((most += 10 * page), show());
  show();
}

const reveal = (hash) => {
  const task = document.getElementById(hash.slice(1));
  if (task?.tagName === "DETAILS") {
    task.hidden = false;
    task.open = true;
    task.scrollIntoView();
  }
};
addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
reveal(location.hash);
