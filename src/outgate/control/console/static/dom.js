// Builds the page's elements. To prevent XSS, every string goes through `visible` into a text node or an
// attribute, and never into markup.

// Controls, bidi and other format characters, odd spaces, and whatever else draws as nothing.
const HIDDEN = /[\p{C}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u2800]|(?! )\p{Zs}/gu;

export function visible(text) {
  return String(text).replace(HIDDEN, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child !== null && child !== undefined && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : visible(child)));
}

function build(element, classes, children) {
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, visible(value));
  }
  element.append(...nodes(children));
  return element;
}

/** h("button.primary", {onclick}, "Text"). The first argument is always a literal. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

/** Replace what is in `parent`, unless it is the same: a selection in it then survives. */
export function fill(parent, ...children) {
  const fresh = parent.cloneNode(false);
  fresh.append(...nodes(children));
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...fresh.childNodes);
}

/**
 * Show `items` in `parent`, each in an element that lasts as long as its key, so that focus stays put.
 * `make(item)` returns the element, whose `update(item)`, if it has one, is called each time.
 */
export function keyed(parent, items, keyOf, make) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.key)) kept.set(child.key, child);
    else child.remove();
  }
  const focused = document.activeElement;
  let place = parent.firstChild;
  for (const [key, item] of wanted) {
    const child = kept.get(key) ?? Object.assign(make(item), { key });
    child.update?.(item);
    if (child === place) place = place.nextSibling;
    else parent.insertBefore(child, place);
  }
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}
