"use strict";

// Without this script the page shows everything. The filters live in the address, to be shared.
const form = document.querySelector("form");
const FILTERS = ["manifest", "runs", "status", "evidence", "verify", "state", "dtype", "core", "place"];
const sections = [...document.querySelectorAll("main > section")].map((element) => ({
  element,
  items: [...element.querySelectorAll(".item")].map((item) => ({
    element: item,
    name: item.querySelector("code").textContent.toLowerCase(),
    cells: [...item.querySelectorAll(".cell")],
  })),
}));

// With a manifest chosen, the other manifests' reasons are not searched.
function textOf(item, manifest) {
  const own = item.querySelectorAll(".op, [data-manifest]");
  const parts = manifest && item.matches("details") ? [...own] : [item];
  return parts
    .filter((part) => (part.dataset.manifest ?? manifest) === manifest)
    .map((part) => part.textContent)
    .join(" ")
    .toLowerCase();
}

// The states in a row of the matrix: that of the chosen dtype, or else all of them.
function statesOf(cell) {
  const dtype = form.elements.dtype.value;
  const heads = [...cell.closest("table").tHead.rows[0].cells];
  return [...cell.parentNode.cells]
    .filter((_, at) => heads[at].dataset.dtype && (!dtype || heads[at].dataset.dtype === dtype))
    .map((each) => each.className);
}

function meets(cell, name, value) {
  if (name === "state") return statesOf(cell).includes(value);
  if (name === "dtype") return statesOf(cell).some(Boolean);
  const held = cell.dataset[name];
  return name === "evidence" ? held.split(" ").includes(value) : held === value;
}

function show() {
  const view = form.elements.view.value;
  for (const label of document.querySelectorAll("[data-views]")) {
    label.hidden = !label.dataset.views.split(" ").includes(view);
  }
  const chosen = FILTERS.map((name) => [name, form.elements[name]])
    .filter(([, select]) => select?.value && !select.closest("label").hidden)
    .map(([name, select]) => [name, select.value]);
  const manifest = form.elements.manifest.value;
  const words = form.elements.q.value.toLowerCase().split(/\s+/).filter(Boolean);

  for (const part of document.querySelectorAll("#ops [data-manifest], #matrix > div")) {
    part.hidden = Boolean(manifest) && part.dataset.manifest !== manifest;
  }
  for (const section of sections) {
    const { element, items } = section;
    element.hidden = element.id !== view;
    if (element.hidden) continue;
    for (const item of items) {
      const text = words.length ? textOf(item.element, manifest) : "";
      const matches =
        words.every((word) => text.includes(word)) &&
        item.cells.some((cell) => chosen.every(([name, value]) => meets(cell, name, value)));
      item.element.hidden = !matches;
    }
    // What is named by a word goes before what only mentions it.
    const rank = ({ name }) =>
      -words.some((word) => name.startsWith(word)) - words.some((word) => name.includes(word));
    const ranked = items.filter((item) => !item.element.hidden).sort((a, b) => rank(a) - rank(b));
    const isRanked = words.length > 0;
    if (isRanked || section.wasRanked) {
      for (const { element } of isRanked ? ranked : items) element.parentNode.append(element);
    }
    section.wasRanked = isRanked;
    form.querySelector("output").value = `${ranked.length} of ${items.length} ${element.dataset.noun}`;
  }
  // The pictures are of everything, and would push the first matches off the screen.
  for (const charts of document.querySelectorAll(".charts")) charts.hidden = words.length > 0;
  form.querySelector("button").hidden = !chosen.length && !words.length;
}

function remember() {
  const set = [...new FormData(form)].filter(([name, value]) => value && `${name}=${value}` !== "view=ops");
  history.replaceState(null, "", `#${new URLSearchParams(set)}`);
  show();
}

function recall() {
  const saved = new URLSearchParams(location.hash.slice(1));
  form.elements.view.value = saved.get("view") ?? "ops";
  for (const name of ["q", ...FILTERS]) {
    if (form.elements[name]) form.elements[name].value = saved.get(name) ?? "";
  }
  show();
}

form.addEventListener("input", remember);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", (event) => {
  event.preventDefault();
  for (const field of form.querySelectorAll(".filters [name]")) field.value = "";
  remember();
});
window.addEventListener("hashchange", recall);
form.hidden = false;
document.body.classList.add("live");
recall();
