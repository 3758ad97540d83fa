// The only module that creates DOM elements. Strings always become text nodes, never markup.

const INVISIBLE_CHARACTERS = /(?![\n\t])[\p{Cc}\p{Cf}]/gu;

/** Escapes control and format characters, since some can reorder text that a user signs. */
function escapeInvisible(text) {
  return String(text).replace(
    INVISIBLE_CHARACTERS,
    (character) => `\\u{${character.codePointAt(0).toString(16)}}`,
  );
}

/**
 * Replaces the children of an element.
 * @param {Element} element
 * @param {...*} children Nodes, text or nested arrays. `null`, `undefined` and `false` are skipped.
 * @returns {Element} `element`.
 */
export function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) {
      element.append(child instanceof Node ? child : escapeInvisible(child));
    }
  }
  return element;
}

function buildElement(createByTag, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = createByTag(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return setChildren(element, children);
}

/**
 * Creates an HTML element, as in `createElement("a.muted", { href }, "text")`.
 * @param {string} selector A tag name, followed by any `.class` names.
 * @param {...*} children The children. A leading plain object sets attributes and `on...`
 *   listeners, so never pass an object from a response there.
 * @returns {HTMLElement}
 */
export function createElement(selector, ...children) {
  return buildElement((tag) => document.createElement(tag), selector, children);
}

/** Creates an SVG element. The arguments are those of `createElement`. */
export function createSvgElement(selector, ...children) {
  const createByTag = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  return buildElement(createByTag, selector, children);
}
