import { clampValue } from "./geometry.ts";

const SI_PREFIXES = ["", "k", "M", "G", "T"];
const SIGNIFICANT_DIGITS = 3;
/** JSON has no infinity, so Python sends a number at least this large in its place. */
const INFINITY_THRESHOLD = 1e30;
/** Below this magnitude, leading zeros would take more space than an exponent. */
const MIN_FIXED_POINT_MAGNITUDE = 0.01;
/** Limits the width of a box in the graph. */
const MAX_LABEL_LENGTH = 32;

/** Rounds to three significant digits, without trailing zeros. */
export function formatNumber(value: number): string {
  return `${Number(value.toPrecision(SIGNIFICANT_DIGITS))}`;
}

/** Formats an integer with thousands separators. */
export function formatCount(count: number): string {
  return count.toLocaleString("en");
}

/** Formats a value with an SI prefix and a unit, such as "1.5 MB". */
export function formatQuantity(value: number, unit = ""): string {
  const magnitude = Math.abs(value);
  if (magnitude >= INFINITY_THRESHOLD) return "∞";
  if (unit === "ms") {
    // This unit already has a prefix.
    if (value < 1) return `${Math.round(value * 1000)} µs`;
    return `${formatNumber(value)} ms`;
  }
  if (value !== 0 && magnitude < MIN_FIXED_POINT_MAGNITUDE) return value.toExponential(1);

  const powerOfThousand = Math.floor(Math.log10(magnitude || 1) / 3);
  const prefixIndex = clampValue(powerOfThousand, 0, SI_PREFIXES.length - 1);
  const mantissa = formatNumber(value / 1000 ** prefixIndex);
  return `${mantissa} ${SI_PREFIXES[prefixIndex]}${unit}`.trim();
}

export function truncateText(text: string, maxLength = MAX_LABEL_LENGTH): string {
  if (text.length <= maxLength) return text;
  // Slicing by code point keeps surrogate pairs intact.
  const codePoints = [...text].slice(0, maxLength - 1);
  return `${codePoints.join("")}…`;
}
