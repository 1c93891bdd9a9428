"""Oracles in exact rational arithmetic."""

from fractions import Fraction


def rational(points):
    return [(Fraction(float(x)), Fraction(float(y))) for x, y in points]


def turn(a, b, c):
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


def hull(points):
    """By gift wrapping, which is safe with exact signs."""
    corners = [points.index(min(points))]
    while True:
        here = best = points[corners[-1]]
        for point in points:
            side = turn(here, best, point)
            farther = (point > best) == (best > here) and point != best
            if best == here or side < 0 or (side == 0 and farther):
                best = point
        if best == points[corners[0]]:
            return corners
        corners.append(points.index(best))


def outline(points):
    return [points[i] for i in hull(points)]


def edges(corners):
    return zip(corners, corners[1:] + corners[:1], strict=True)


def area(corners):
    return sum(turn((0, 0), a, b) for a, b in edges(corners)) / Fraction(2)


def contains(corners, point):
    if any(turn(a, b, point) == 0 and min(a, b) <= point <= max(a, b) for a, b in edges(corners)):
        return True
    spanning = [(a, b) for a, b in edges(corners) if (a[0] > point[0]) != (b[0] > point[0])]
    heights = [a[1] + (point[0] - a[0]) * (b[1] - a[1]) / (b[0] - a[0]) for a, b in spanning]
    return sum(height > point[1] for height in heights) % 2 == 1


def overlaps(first, second):
    """For each measure, its value and its condition number."""
    a, b = outline(first), outline(second)
    shared = a if len(b) > 2 else []
    for start, end in edges(b):
        cut = []
        for p, q in edges(shared):
            dp, dq = turn(start, end, p), turn(start, end, q)
            cut += [p] if dp >= 0 else []
            if dp * dq < 0:
                cut.append(tuple(u + (v - u) * dp / (dp - dq) for u, v in zip(p, q, strict=True)))
        shared = cut
    either, joint = area(a) + area(b) - area(shared), area(outline(a + b))
    side = max(max(axis) - min(axis) for axis in zip(*a, *b, strict=True))

    def ratio(top, bottom):
        return (float(top / bottom), float(side**2 / bottom)) if bottom else (0.0, 1.0)

    iou, filled = ratio(area(shared), either), ratio(either, joint)
    return {
        "iou": iou,
        "iof": ratio(area(shared), area(a)),
        "giou": (iou[0] + filled[0] - 1, max(iou[1], filled[1])),
    }
