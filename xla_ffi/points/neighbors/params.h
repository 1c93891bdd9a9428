// The search behind knn and ball_query, and its gradient: the checked arguments, and what each back
// end provides.
//
// A live query's *candidates* are the live points of its cloud, within the radius if there is one.
// The result lists the first k of them, by distance and then index, or by index alone. Slots left
// over hold -1 and +inf.
//
// For the slot of query q that holds point p, the distance is d = |q - p|^2. With the cotangent g,
//   d_queries[q] += 2 g (q - p),    d_points[p] -= 2 g (q - p),
// unless d is not finite.
#pragma once

#include "points/tree/tree.h"

namespace jaxops::points {

struct SearchParams {
  int64_t items;
  DType dtype;
  Cloud queries;
  Cloud points;  // for a search by brute force
  Tree tree;     // or else this
  int k;
  bool by_index, excludes_self;
  bool has_radius;
  double squared_radius;  // rounded as `dtype` rounds it
  Batched indices;        // int32 (queries, k)
  Batched distances;      // (queries, k)
  Batched overflow;       // bool (queries), if there is a radius: there are over k candidates
};

struct GradientParams {
  int64_t items;
  DType dtype;
  Cloud queries, points;
  int k;
  Batched indices, distances, cotangent;
  Batched d_queries, d_points;  // either may be absent
  int64_t items_per_sum;        // how many adjacent items share their d_points
};

// Neither search is called without queries.
void search_tree(const Device& device, Call& call, const SearchParams& p);
void search_by_brute_force(const Device& device, const SearchParams& p);
void distance_gradients(const Device& device, Call& call, const GradientParams& p);

}  // namespace jaxops::points
