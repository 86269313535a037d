// Drawing the map on its canvas.

import { fillOf, inkOn } from "./colourings.js";
import { counted, sum } from "./dom.js";

const MARKED_FROM = 12;
const DIMMED = 0.12;
// Browsers refuse a canvas that is much taller.
const MOST_PIXELS = 16000;

/** With the name of a key that is `picked`, all the others are dimmed. */
export function paint(canvas, width, layout, colouring, picked) {
  const scale = Math.min(devicePixelRatio, MOST_PIXELS / layout.height);
  canvas.width = Math.round(width * scale);
  canvas.height = Math.round(layout.height * scale);
  const pen = canvas.getContext("2d");
  const { color, fontFamily } = getComputedStyle(canvas);
  pen.scale(scale, scale);
  pen.textBaseline = "middle";
  pen.fillStyle = color;
  for (const block of layout.blocks) paintWords(pen, layout, block, fontFamily);

  pen.textAlign = "center";
  pen.font = `600 ${Math.max(9, Math.round(layout.size * 0.44))}px ${fontFamily}`;
  for (const block of layout.blocks) {
    block.nodes.forEach((node, index) => {
      node.cards.forEach((look, card) => {
        const keyOf = (part) => colouring.keyOf(part, look, node.state);
        paintCard(
          pen,
          layout.corner({ block, index, card }),
          layout.size,
          look.parts,
          keyOf,
          picked,
        );
      });
    });
  }
}

function paintWords(pen, layout, block, family) {
  const gpus = sum(block.nodes, (node) => node.cards.length);
  const middle = block.titleTop + 10;
  pen.globalAlpha = 1;
  pen.font = `600 12px ${family}`;
  pen.fillText(block.model, 0, middle);
  const after = pen.measureText(block.model).width + 10;
  pen.globalAlpha = 0.7;
  pen.font = `11px ${family}`;
  pen.fillText(`${counted(block.nodes.length, "node")}, ${counted(gpus, "GPU")}`, after, middle);
  if (!layout.isNamed) return;
  const fitting = Math.floor(block.tileWidth / 6);
  block.nodes.forEach(({ name }, index) => {
    const [x, y] = layout.corner({ block, index, card: 0 });
    // The names of a cloud's nodes differ at their ends.
    pen.fillText(
      name.length > fitting ? `…${name.slice(1 - fitting)}` : name,
      x,
      y - 8,
      block.tileWidth,
    );
  });
}

function paintCard(pen, [x, y], size, parts, keyOf, picked) {
  const isMarked = size >= MARKED_FROM;
  if (isMarked) {
    pen.save();
    pen.beginPath();
    pen.roundRect(x, y, size, size, size / 6);
    pen.clip();
  }
  const unit = size / sum(parts, (part) => part.share);
  const seam = parts.length > 1 && size / parts.length >= 3 ? 0.6 : 0;
  let left = x;
  for (const part of parts) {
    const [key, width] = [keyOf(part), part.share * unit];
    pen.globalAlpha = picked && key.name !== picked ? DIMMED : 1;
    pen.fillStyle = fillOf(key);
    pen.fillRect(left, y, width - seam, size);
    if (isMarked && width >= 10) {
      pen.fillStyle = inkOn(fillOf(key));
      pen.fillText(key.mark, left + width / 2, y + size / 2 + 0.5);
    }
    left += width;
  }
  if (isMarked) pen.restore();
}
