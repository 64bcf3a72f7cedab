#pragma once

// CUDA's small vectors, with the alignment that the device demands of them.

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1)
      : x(width), y(height), z(depth) {}

  unsigned x, y, z;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SLUICE_DEFINE_VECTORS(name, Element)                                     \
  struct alignas(2 * sizeof(Element)) name##2 {                                  \
    Element x, y;                                                                \
  };                                                                             \
  struct alignas(4 * sizeof(Element)) name##4 {                                  \
    Element x, y, z, w;                                                          \
  };                                                                             \
  constexpr name##2 make_##name##2(Element x, Element y) { return {x, y}; }      \
  constexpr name##4 make_##name##4(Element x, Element y, Element z, Element w) { \
    return {x, y, z, w};                                                         \
  }
// NOLINTEND(bugprone-macro-parentheses)

SLUICE_DEFINE_VECTORS(float, float)
SLUICE_DEFINE_VECTORS(int, int)
SLUICE_DEFINE_VECTORS(uint, unsigned)
