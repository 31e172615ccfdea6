"use strict";
// Everything that belongs to a stage lists that stage's number in data-stage.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byStage = new Map();
for (const element of all("[data-stage]")) {
  for (const stage of element.dataset.stage.split(" ")) {
    if (!byStage.has(stage)) byStage.set(stage, []);
    byStage.get(stage).push(element);
  }
}

let lit = [];
let shown = "";
let pinned = false;

function light(element) {
  const stages = element ? element.dataset.stage : "";
  if (stages === shown) return;
  shown = stages;
  for (const each of lit) each.classList.remove("lit");
  lit = stages ? stages.split(" ").flatMap((stage) => byStage.get(stage)) : [];
  // An inlined stage has no code of its own: its formula stands in that of its readers.
  const hosts = lit.flatMap((each) => each.dataset.within?.split(" ") ?? []);
  lit = lit.concat(hosts.flatMap((stage) => byStage.get(stage)).filter((each) => each.closest("#ir, #code")));
  for (const each of lit) each.classList.add("lit");
  for (const pane of all(".pane .scroll")) if (element && !pane.contains(element)) reveal(pane, ".lit");
}

function reveal(pane, selector) {
  // A stage's buffer is often allocated far from the loops that fill it.
  const lines = all(`.view:not([hidden]) ${selector}`, pane).filter((line) => !line.textContent.includes("= allocate("));
  const visible = (line) => line.offsetTop >= pane.scrollTop && line.offsetTop < pane.scrollTop + pane.clientHeight - 20;
  if (lines.length && !lines.some(visible)) pane.scrollTop = lines[0].offsetTop - 40;
}

const linked = (event) => event.target.closest(".line[data-stage], .node");
for (const type of ["mouseover", "focusin"]) {
  document.addEventListener(type, (event) => pinned || light(linked(event)));
}
document.addEventListener("click", (event) => {
  if (event.target.closest("button, select, a")) return;
  const element = linked(event);
  pinned = Boolean(element) && !(pinned && element.dataset.stage === shown);
  light(element);
});

function show(pane, position) {
  all(".view", pane).forEach((view, k) => (view.hidden = k !== position));
  reveal(pane.querySelector(".scroll"), lit.length ? ".lit" : ".changed");
}

for (const pane of all(".pane")) {
  const tabs = all(".tabs button", pane);
  tabs.forEach((tab, position) =>
    tab.addEventListener("click", () => {
      for (const each of tabs) each.setAttribute("aria-pressed", each === tab);
      show(pane, position);
    }),
  );
}

const ir = document.getElementById("ir");
const passes = ir.querySelector("select");
const steps = all("[data-step]", ir);
const usable = all("option:not([disabled])", passes);

function step(position) {
  usable[position].selected = true;
  show(ir, position);
  for (const button of steps) button.disabled = !usable[position + Number(button.dataset.step)];
}
passes.addEventListener("change", () => step(Number(passes.value)));
for (const button of steps) {
  button.addEventListener("click", () => step(Number(passes.value) + Number(button.dataset.step)));
}
step(0);
