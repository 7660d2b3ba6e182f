// Each function writes a quantity as its number and its unit.

const digits = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export const count = (value) => [digits(value), ""];
export const rate = (tokensPerSecond) => [digits(tokensPerSecond), "tok/s"];
export const percent = (fraction) => [digits(100 * fraction), "%"];
export const duration = (seconds) => (seconds < 1 ? [digits(1000 * seconds), "ms"] : [digits(seconds), "s"]);

export const written = ([number, unit]) => (unit === "%" ? number + unit : `${number} ${unit}`.trim());
