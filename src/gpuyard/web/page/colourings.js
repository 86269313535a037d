// The ways to colour the map. A key has a mark and a name too, so none rests on colour alone.

const key = (name, mark, light, dark = light) => ({ name, mark, light, dark });

const FREE = key("Free", "", "#e8ebf0", "#2a303a");
const NOMINATED = key("Nominated for a pod", "·", "#c9d6ee", "#39475f");
const SHUT = key("Free, out of service", "–", "#c3c9d3", "#434b59");
const LOST = key("Not allocatable", "×", "#1a202b", "#f2f4f8");
const OTHERS = key("Other queues", "+", "#8d97a6", "#6c7686");
const TEAM_COLOURS = [
  "#2f6fde",
  "#f0a52b",
  "#2fb39a",
  "#c93f76",
  "#7fc4f2",
  "#7a52c7",
  "#b4cf52",
  "#a1562b",
];

const USE = new Map([
  [0, key("Held but idle", "z", "#f0a52b")],
  [25, key("Up to 25%", "1", "#b6d3fa", "#2c4a7c")],
  [50, key("Up to 50%", "2", "#74a9f2", "#3568b8")],
  [75, key("Up to 75%", "3", "#2f6fde", "#5f9cf5")],
  [100, key("Up to 100%", "4", "#173f8f", "#b1d0ff")],
  [null, key("Use unknown", "?", "#a9b1bd", "#5a6372")],
]);

export const HEALTH = {
  healthy: key("No fault known", "", "#a9dcc6", "#28594a"),
  quarantined: key("Quarantined", "Q", "#c9302a", "#ff7466"),
  faulty: key("Faulty, in service", "!", "#f0a52b"),
  notReady: key("Not ready", "N", "#7a52c7", "#a98bf0"),
  reshaping: key("Reshaping", "R", "#2f6fde", "#5f9cf5"),
  cordoned: key("Cordoned", "C", "#697383", "#9aa4b4"),
};

export const darkMode = matchMedia("(prefers-color-scheme: dark)");
export const fillOf = ({ light, dark }) => (darkMode.matches ? dark : light);

export function inkOn(fill) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(fill.slice(at, at + 2), 16));
  return 0.3 * red + 0.59 * green + 0.11 * blue > 128 ? "#11151c" : "#ffffff";
}

export const teamName = (queue) => queue.replace(/^namespace\//, "ns/");

const MOST_TEAMS = 12;
let teams = new Map();

/** The largest queues are drawn in their own colours, which go by the server's `numbers`. */
export function chooseTeams(largestFirst, numbers) {
  const numbered = largestFirst.filter((it) => Object.hasOwn(numbers, it)).slice(0, MOST_TEAMS);
  const marks = new Map();
  for (const queue of numbered.toSorted((one, other) => numbers[one] - numbers[other])) {
    const own = queue.replace(/^namespace\/|[^a-z0-9]/g, "");
    const letters = [...`${own}abcdefghijkl`.toUpperCase()];
    marks.set(
      queue,
      letters.find((it) => ![...marks.values()].includes(it)),
    );
  }
  teams = new Map(
    numbered.map((it) => [it, key(teamName(it), marks.get(it), colourOf(numbers[it]))]),
  );
}

/** Past the chosen colours, hues go round by the golden angle, which keeps neighbours apart. */
function colourOf(number) {
  if (number < TEAM_COLOURS.length) return TEAM_COLOURS[number];
  const [hue, light] = [(number * 137.508) % 360, [0.3, 0.72, 0.5][number % 3]];
  const channel = (offset) => {
    const turn = (offset + hue / 30) % 12;
    const swing = Math.max(-1, Math.min(turn - 3, 9 - turn, 1)) * Math.min(light, 1 - light);
    return Math.round(255 * (light - 0.7 * swing));
  };
  return `#${[0, 8, 4].map((it) => channel(it).toString(16).padStart(2, "0")).join("")}`;
}

const ifHeld = (keyOf) => (part, card, state) => {
  if (card.cut === "lost") return LOST;
  if (part.phase === "free") return ["healthy", "faulty"].includes(state) ? FREE : SHUT;
  return part.phase === "kept" ? NOMINATED : keyOf(part);
};

/** `keys` is the order of the legend. `keyOf` takes a part, its card and its node's state. */
export const COLOURINGS = {
  team: {
    keys: () => [...teams.values(), OTHERS, NOMINATED, FREE, SHUT, LOST],
    keyOf: ifHeld((part) => teams.get(part.queue) ?? OTHERS),
  },
  use: {
    keys: () => [...USE.values(), NOMINATED, FREE, SHUT, LOST],
    keyOf: ifHeld((part) => USE.get(part.use)),
  },
  health: {
    keys: () => [...Object.values(HEALTH), LOST],
    keyOf: (_, card, state) => (card.cut === "lost" ? LOST : HEALTH[state]),
  },
};
