export const FONT_FAMILY = "system-ui, -apple-system, 'Segoe UI', sans-serif";

export interface Font {
  size: number;
  weight: number;
}

/** The layout measures text in the same fonts that the scene draws it in. */
export const FONTS = {
  title: { size: 13, weight: 600 },
  groupHeader: { size: 12, weight: 600 },
  badge: { size: 11, weight: 600 },
  metric: { size: 11, weight: 600 },
  caption: { size: 11, weight: 400 },
  stub: { size: 10.5, weight: 400 },
  quantization: { size: 10.5, weight: 400 },
} satisfies Record<string, Font>;

let measureContext: CanvasRenderingContext2D | undefined;
const textWidthCache = new Map<string, number>();

export function formatCssFont({ size, weight }: Font): string {
  return `${weight} ${size}px ${FONT_FAMILY}`;
}

export function measureTextWidth(text: string, font: Font): number {
  const cacheKey = `${font.size}:${font.weight}:${text}`;
  const cachedWidth = textWidthCache.get(cacheKey);
  if (cachedWidth !== undefined) return cachedWidth;

  measureContext ??= document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;
  measureContext.font = formatCssFont(font);
  const { width } = measureContext.measureText(text);
  textWidthCache.set(cacheKey, width);
  return width;
}
