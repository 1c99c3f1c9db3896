export interface Point {
  x: number;
  y: number;
}

export interface Size {
  width: number;
  height: number;
}

export interface Rectangle extends Point, Size {}

/** Limits `value` to the range from `min` to `max`. If `min` exceeds `max`, returns `max`. */
export function clampValue(value: number, min: number, max: number): number {
  return Math.min(Math.max(value, min), max);
}

export function containsPoint(rectangle: Rectangle, point: Point): boolean {
  const containsX = point.x >= rectangle.x && point.x <= rectangle.x + rectangle.width;
  const containsY = point.y >= rectangle.y && point.y <= rectangle.y + rectangle.height;
  return containsX && containsY;
}

export function expandRectangle({ x, y, width, height }: Rectangle, margin: number): Rectangle {
  return { x: x - margin, y: y - margin, width: width + 2 * margin, height: height + 2 * margin };
}
