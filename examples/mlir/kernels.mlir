// linalg: one metric of pairwise_distance, for float32.
func.func @pairwise_distance__l1(%queries: tensor<?x?xf32>, %vectors: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %m = tensor.dim %queries, %first : tensor<?x?xf32>
  %n = tensor.dim %vectors, %first : tensor<?x?xf32>
  %empty = tensor.empty(%m, %n) : tensor<?x?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x?xf32>) -> tensor<?x?xf32>
  %sums = linalg.generic {
      indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (j, k)>, affine_map<(i, j, k) -> (i, j)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%queries, %vectors : tensor<?x?xf32>, tensor<?x?xf32>) outs(%zeros : tensor<?x?xf32>) {
    ^bb0(%a: f32, %b: f32, %sum: f32):
      %difference = arith.subf %a, %b : f32
      %term = math.absf %difference : f32
      %next = arith.addf %sum, %term : f32
      linalg.yield %next : f32
  } -> tensor<?x?xf32>
  return %sums : tensor<?x?xf32>
}

// StableHLO: two_sum, for float32. Inputs of any rank are folded into the function's one dimension.
func.func @two_sum(%a: tensor<?xf32>, %b: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  %sum = stablehlo.add %a, %b : tensor<?xf32>
  %b_part = stablehlo.subtract %sum, %a : tensor<?xf32>
  %a_part = stablehlo.subtract %sum, %b_part : tensor<?xf32>
  %a_error = stablehlo.subtract %a, %a_part : tensor<?xf32>
  %b_error = stablehlo.subtract %b, %b_part : tensor<?xf32>
  %error = stablehlo.add %a_error, %b_error : tensor<?xf32>
  return %sum, %error : tensor<?xf32>, tensor<?xf32>
}
