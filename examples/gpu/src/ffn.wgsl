// An FFN over a list of neurons, from bundles as they lie in a pack. `program.rs` puts the
// constants and `activate` in front of this.
//
// Tokens are taken TILE at a time, so that each weight is unpacked once for all of them.

struct Task {
    tokens: u32,
    neurons: u32,
    // `down` splits the list into this many slices, to keep the device busy when tokens are few.
    slices: u32,
    // A neuron's position, and in the top byte a bit for each of eight tokens that it counts for.
    list: array<u32>,
}

@group(0) @binding(0) var<storage> task: Task;
@group(0) @binding(1) var<storage> input: array<vec4f>;
// By token, then place in the list.
@group(0) @binding(2) var<storage, read_write> hidden: array<f32>;
// By slice, then token. `total` leaves the result in the first slice.
@group(0) @binding(3) var<storage, read_write> sums: array<vec4f>;
@group(1) @binding(0) var<storage> weights: array<u32>;

// A block has WORDS words of levels, each of which holds PLANES runs of four weights.
const WORDS = BITS;
const PLANES = 8u / BITS;
const BLOCK_BYTES = 2u + 4u * WORDS;
const GROUPED = BLOCKS / 8u * 8u;
const ROW_BYTES = BLOCKS * BLOCK_BYTES;
const QUADS = 8u * BLOCKS;

// Blocks outside a group of eight can start in the middle of a word, and so can rows after them.
fn word(byte: u32) -> u32 {
    let first = weights[byte / 4u];
    if GROUPED == BLOCKS || byte % 4u == 0u {
        return first;
    }
    return (first >> 16u) | (weights[byte / 4u + 1u] << 16u);
}

fn scale(row: u32, block: u32) -> f32 {
    let lane = select(0u, block % 8u, block < GROUPED);
    let byte = row + (block - lane) * BLOCK_BYTES + 2u * lane;
    return unpack2x16float(weights[byte / 4u] >> (8u * (byte % 4u))).x;
}

fn packed(row: u32, block: u32, index: u32) -> u32 {
    let lane = block % 8u;
    let grouped = (block - lane) * BLOCK_BYTES + 16u + 4u * lane + 32u * index;
    return word(row + select(block * BLOCK_BYTES + 2u + 4u * index, grouped, block < GROUPED));
}

fn levels(bits: u32, plane: u32) -> vec4f {
    let bytes = vec4u(bits) >> (vec4u(0u, 8u, 16u, 24u) + 4u * plane);
    if BITS == 4u {
        return vec4f(bytes & vec4u(15u)) - 8.0;
    }
    return vec4f((bytes & vec4u(255u)) ^ vec4u(128u)) - 128.0;
}

fn bundle(place: u32) -> u32 {
    return (task.list[place] & 0xffffffu) * STRIDE;
}

// The block and the index of a row's `n`th word, so that neighbouring threads read neighbouring words.
fn locate(n: u32) -> vec2u {
    return vec2u(n / (8u * WORDS) * 8u + n % 8u, n / 8u % WORDS);
}

// Tokens and planes are written out, since wgpu's guard against endless loops stops unrolling.
fn tile(quad: u32) -> mat4x4f {
    if TILE == 1u {
        return mat4x4f(input[quad], vec4f(), vec4f(), vec4f());
    }
    return mat4x4f(input[quad], input[quad + QUADS], input[quad + 2u * QUADS], input[quad + 3u * QUADS]);
}

// One word's products with a tile of tokens.
fn products(row: u32, at: vec2u, first: u32) -> vec4f {
    let bits = packed(row, at.x, at.y);
    let quad = first * QUADS + 8u * at.x + at.y;
    var sum = levels(bits, 0u) * tile(quad);
    if PLANES == 2u {
        sum += levels(bits, 1u) * tile(quad + WORDS);
    }
    return scale(row, at.x) * sum;
}

// The products of the first input row and of the second, if there is one.
var<workgroup> parts: array<mat2x4f, WORKGROUP_SIZE>;

// A workgroup for each neuron and tile.
@compute @workgroup_size(WORKGROUP_SIZE)
fn gate_and_up(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let start = bundle(id.x);
    var sum = mat2x4f();
    for (var n = lane; locate(n).x < BLOCKS; n += WORKGROUP_SIZE) {
        sum[0] += products(start + BIAS_BYTES, locate(n), id.y * TILE);
        if INPUT_ROWS == 2u {
            sum[1] += products(start + BIAS_BYTES + ROW_BYTES, locate(n), id.y * TILE);
        }
    }
    parts[lane] = sum;
    for (var half = WORKGROUP_SIZE / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if lane < half {
            parts[lane] += parts[lane + half];
        }
    }
    workgroupBarrier();
    if lane < TILE {
        var values = vec2f(parts[0][0][lane], parts[0][1][lane]);
        if BIAS_BYTES > 0u {
            values += bitcast<vec2f>(vec2u(weights[start / 4u], weights[start / 4u + INPUT_ROWS - 1u]));
        }
        let token = id.y * TILE + lane;
        let counts = ((task.list[id.x] >> (24u + token % 8u)) & 1u) == 1u;
        let up = select(1.0, values.y, INPUT_ROWS == 2u);
        hidden[token * task.neurons + id.x] = select(0.0, activate(values.x, up), counts);
    }
}

fn outer(values: vec4f, factors: vec4f) -> mat4x4f {
    return mat4x4f(values * factors.x, values * factors.y, values * factors.z, values * factors.w);
}

// Writes one quad of each token in a tile that has `tokens` of them.
fn store(quad: u32, tokens: u32, sum: mat4x4f) {
    sums[quad] = sum[0];
    for (var token = 1u; token < min(TILE, tokens); token++) {
        sums[quad + token * QUADS] = sum[token];
    }
}

// A thread for each word of the down row, tile and slice.
@compute @workgroup_size(WORKGROUP_SIZE)
fn down(@builtin(global_invocation_id) id: vec3u) {
    let at = locate(id.x);
    if at.x >= BLOCKS {
        return;
    }
    let first = id.y * TILE;
    let neurons = task.neurons;
    let slices = task.slices;
    var low = mat4x4f();
    var high = mat4x4f();
    for (var place = id.z; place < neurons; place += slices) {
        let own = first * neurons + place;
        var factors = vec4f(hidden[own], 0.0, 0.0, 0.0);
        if TILE > 1u {
            factors = vec4f(factors.x, hidden[own + neurons], hidden[own + 2u * neurons], hidden[own + 3u * neurons]);
        }
        let row = bundle(place) + BIAS_BYTES + INPUT_ROWS * ROW_BYTES;
        let bits = packed(row, at.x, at.y);
        factors *= scale(row, at.x);
        low += outer(levels(bits, 0u), factors);
        if PLANES == 2u {
            high += outer(levels(bits, 1u), factors);
        }
    }
    let quad = (id.z * task.tokens + first) * QUADS + 8u * at.x + at.y;
    store(quad, task.tokens - first, low);
    if PLANES == 2u {
        store(quad + WORDS, task.tokens - first, high);
    }
}

var<workgroup> totals: array<vec4f, WORKGROUP_SIZE>;

// Eight threads for each four outputs, each with an eighth of the slices.
@compute @workgroup_size(WORKGROUP_SIZE)
fn total(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    let count = task.tokens * QUADS;
    let quad = id.x * 8u + lane % 8u;
    var sum = vec4f();
    for (var slice = lane / 8u; slice < task.slices; slice += WORKGROUP_SIZE / 8u) {
        sum += sums[slice * count + quad];
    }
    totals[lane] = sum;
    workgroupBarrier();
    if lane < 8u {
        for (var other = lane + 8u; other < WORKGROUP_SIZE; other += 8u) {
            sum += totals[other];
        }
        sums[quad] = sum;
    }
}
