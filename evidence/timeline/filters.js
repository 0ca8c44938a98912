// The page is whole without this. It only hides and shows, and never writes markup.
"use strict";
const [bar, severity, type, text, matches] =
  ["filters", "severity", "type", "text", "matches"].map(id => document.getElementById(id));
const tableRows = document.querySelectorAll("#trials tbody tr");
const wordsOf = element => element ? element.textContent.toLowerCase() : "";
const trials = [...document.querySelectorAll(".trial")].map((section, index) => ({
  section,
  tableRow: tableRows[index],
  words: wordsOf(tableRows[index]),
  rows: [...section.querySelectorAll(".events li")].map(row => ({row, words: wordsOf(row)})),
}));
const MOST_OPENED = 5;

function filter() {
  const terms = text.value.toLowerCase().split(/\s+/).filter(Boolean);
  const severities = severity.value.split(" ");
  const found = [];
  let shown = 0, all = 0;
  for (const trial of trials) {
    const wanted = terms.filter(term => !trial.words.includes(term));
    const before = shown;
    for (const {row, words} of trial.rows) {
      row.hidden = !((!severity.value || severities.includes(row.className))
        && (!type.value || type.value === row.dataset.type)
        && wanted.every(term => words.includes(term)));
      shown += !row.hidden;
    }
    all += trial.rows.length;
    if (!trial.tableRow) continue;
    const isFound = shown > before || !(severity.value || type.value || wanted.length);
    trial.section.hidden = trial.tableRow.hidden = !isFound;
    if (isFound) found.push(trial);
  }
  if (found.length <= MOST_OPENED && found.length < tableRows.length) {
    for (const trial of found) trial.section.open = true;
  }
  const ofTrials = tableRows.length ? `${found.length} of ${trials.length} trials, ` : "";
  matches.textContent = `${ofTrials}${shown} of ${all} rows`;
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target?.closest("[hidden]")) {
    severity.value = type.value = text.value = "";
    filter();
  }
  target?.closest("details")?.setAttribute("open", "");
}

function goToMoment(lane, x) {
  const box = lane.getBoundingClientRect();
  const at = (x - box.left) / box.width * lane.parentNode.dataset.seconds;
  const distance = row => Math.abs(row.dataset.at - at);
  const rows = [...lane.closest(".trial").querySelectorAll("[data-at]:not([hidden])")];
  const name = lane.classList[0];
  const alike = rows.filter(row =>
    name === "commands" ? row.dataset.type === "exec" : name === row.className);
  const [nearest] = (alike.length ? alike : rows).sort((a, b) => distance(a) - distance(b));
  if (!nearest) return;
  nearest.tabIndex = -1;
  nearest.focus({preventScroll: true});
  nearest.scrollIntoView({block: "center"});
}

bar.addEventListener("input", filter);
addEventListener("click", ({target, clientX}) => {
  const link = target.closest("a"), lane = target.closest(".strip svg");
  if (link) reveal(link.hash);
  if (lane) goToMoment(lane, clientX);
});
addEventListener("keydown", event => {
  if (event.key !== "/" || event.target === text) return;
  event.preventDefault();
  text.focus();
});
bar.hidden = false;
document.body.classList.add("scripted");
filter();
reveal(location.hash);
