/** Maps numbers to colours. */
import { clampValue } from "../utils/geometry.ts";

export interface ValueRange {
  min: number;
  max: number;
}

export interface ColourScale extends ValueRange {
  /** Evenly spaced colour stops, each of the form "#rrggbb". */
  colours: string[];
}

export interface Palettes {
  sequential: string[];
  diverging: string[];
}

/** The positions of red, green and blue in "#rrggbb". */
const CHANNEL_OFFSETS = [1, 3, 5];
/** Heat maps look up their colours in a table, which is faster than interpolating per pixel. */
const LOOKUP_TABLE_SIZE = 256;
/** Magenta occurs in no palette, so it identifies NaN and infinity. */
export const NON_FINITE_RGB = [255, 0, 255];
const BYTES_PER_PIXEL = 4;
const OPAQUE_ALPHA = 255;

function parseChannel(colour: string, offset: number): number {
  return Number.parseInt(colour.slice(offset, offset + 2), 16);
}

/** Returns [red, green, blue] at `fraction`, from 0 to 1, along the colour stops. */
export function interpolateColour(colours: string[], fraction: number): number[] {
  const position = clampValue(fraction, 0, 1) * (colours.length - 1);
  const lowerColour = colours[Math.floor(position)];
  const upperColour = colours[Math.ceil(position)];
  const weight = position % 1;
  return CHANNEL_OFFSETS.map((offset) => {
    const lower = parseChannel(lowerColour, offset);
    const upper = parseChannel(upperColour, offset);
    return Math.round(lower + (upper - lower) * weight);
  });
}

/** Returns the range of the finite values, or 0 to 0 if there are none. */
export function computeFiniteRange(arrays: Float64Array[]): ValueRange {
  let min = Infinity;
  let max = -Infinity;
  for (const array of arrays) {
    for (const value of array) {
      if (!Number.isFinite(value)) continue;
      min = Math.min(min, value);
      max = Math.max(max, value);
    }
  }
  if (min > max) return { min: 0, max: 0 };
  return { min, max };
}

/** Returns a scale that is symmetric about zero and covers the range. */
export function createDivergingScale({ min, max }: ValueRange, palettes: Palettes): ColourScale {
  const maxMagnitude = Math.max(-min, max);
  return { colours: palettes.diverging, min: -maxMagnitude, max: maxMagnitude };
}

/** Returns a diverging scale if the range has both signs, and otherwise a sequential one. */
export function chooseColourScale(range: ValueRange, palettes: Palettes): ColourScale {
  if (range.min < 0 && range.max > 0) return createDivergingScale(range, palettes);
  return { colours: palettes.sequential, ...range };
}

function computeLookupIndex(value: number, min: number, max: number): number {
  if (max <= min) return LOOKUP_TABLE_SIZE / 2;
  // Halving the operands keeps the subtraction from overflowing near the float64 limit.
  const offset = value / 2 - min / 2;
  const span = max / 2 - min / 2;
  return Math.round(((LOOKUP_TABLE_SIZE - 1) * offset) / span);
}

/** Writes one RGBA pixel to `pixels` for each value. */
export function writePixels(
  pixels: Uint8ClampedArray,
  values: Float64Array,
  { colours, min, max }: ColourScale,
): void {
  const lookupTable = Array.from({ length: LOOKUP_TABLE_SIZE }, (_, index) =>
    interpolateColour(colours, index / (LOOKUP_TABLE_SIZE - 1)),
  );
  for (let index = 0; index < values.length; index++) {
    const value = values[index];
    let rgb = NON_FINITE_RGB;
    if (Number.isFinite(value)) rgb = lookupTable[computeLookupIndex(value, min, max)];
    const offset = BYTES_PER_PIXEL * index;
    // `pixels.set` is several times slower.
    pixels[offset] = rgb[0];
    pixels[offset + 1] = rgb[1];
    pixels[offset + 2] = rgb[2];
    pixels[offset + 3] = OPAQUE_ALPHA;
  }
}
