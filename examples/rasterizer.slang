// Soft-edged triangles, painted in order over a white background. The image is [height, width, 3] and spans 0 to 1.

static const int MOST_TRIANGLES = 16;

// How far a point is to the left of the line from a to b.
[Differentiable]
float leftOf(float2 a, float2 b, no_diff float2 point)
{
    float2 along = normalize(b - a);
    return along.x * (point.y - a.y) - along.y * (point.x - a.x);
}

[Differentiable]
float2 corner(DiffTensorView corners, uint triangle, uint index)
{
    return float2(corners[uint3(triangle, index, 0)], corners[uint3(triangle, index, 1)]);
}

[Differentiable]
float coverage(float2 a, float2 b, float2 c, no_diff float2 point, no_diff float softness)
{
    float3 sides = float3(leftOf(a, b, point), leftOf(b, c, point), leftOf(c, a, point));
    float winding = leftOf(a, b, detach(c)) < 0 ? -1 : 1;
    float inside = min(winding * sides.x, min(winding * sides.y, winding * sides.z));
    return 1 / (1 + exp(-clamp(inside / softness, -30, 30)));
}

[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void rasterize(DiffTensorView corners, DiffTensorView colors, no_diff float softness, DiffTensorView image)
{
    uint3 pixel = cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx();
    if (pixel.x >= image.size(1) || pixel.y >= image.size(0))
        return;
    float2 point = (float2(pixel.xy) + 0.5) / float2(image.size(1), image.size(0));

    float3 color = float3(1);
    [MaxIters(MOST_TRIANGLES)]
    for (uint t = 0; t < min(corners.size(0), MOST_TRIANGLES); t++)
    {
        float alpha = coverage(corner(corners, t, 0), corner(corners, t, 1), corner(corners, t, 2), point, softness);
        color = lerp(color, float3(colors[uint2(t, 0)], colors[uint2(t, 1)], colors[uint2(t, 2)]), alpha);
    }
    image[uint3(pixel.yx, 0)] = color.r;
    image[uint3(pixel.yx, 1)] = color.g;
    image[uint3(pixel.yx, 2)] = color.b;
}
