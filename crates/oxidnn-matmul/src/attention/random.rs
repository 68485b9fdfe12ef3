//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_ops::random::{FLOATS, one_in, pick, view};
use oxidnn_ops::registration::{Direction, Registered, Tensors};

use super::problem::SCALES;
use super::{Attention, Diagonal, Settings};

/// The products of the largest problem's scores. The reference takes about a tenth of a second for them.
const MOST_PRODUCTS: usize = 3 << 20;

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let dtype = pick(rng, &FLOATS);
    let head_size = pick(rng, &[1, 3, 8, 16, 16, 32, 40, 64, 64, 72, 128, 160, 256, 300, 512]);
    let value_size = if one_in(rng, 3) { pick(rng, &[1, 8, 24, 64, 130, 512]) } else { head_size };
    let mut batch = pick(rng, &[1, 2, 3]);
    let key_heads = pick(rng, &[1, 1, 2]);
    let heads = key_heads * pick(rng, &[1, 1, 2, 3]);
    let mut queries = pick(rng, &[1, 2, 7, 16, 49, 64, 65, 130, 270]);
    let mut keys = if one_in(rng, 3) { queries } else { pick(rng, &[1, 5, 32, 64, 77, 97, 200, 300]) };
    while batch * heads * queries * keys * head_size.max(value_size) > MOST_PRODUCTS {
        let longest = if queries > keys { &mut queries } else { &mut keys };
        *(if batch > 1 { &mut batch } else { longest }) /= 2;
    }

    let (left, right) = match rng.usize(..6) {
        0 | 1 => (None, Some(0)),
        2 => (Some(rng.usize(..keys)), pick(rng, &[None, Some(0), Some(9)])),
        _ => (None, None),
    };
    let has_bias = one_in(rng, 3);
    let settings = Settings {
        pass: pick(rng, Direction::ALL),
        left,
        right,
        diagonal: pick(rng, Diagonal::ALL),
        dropout: one_in(rng, 4),
        log_sum_exp: rng.bool(),
        max_score: one_in(rng, 3),
        bias_gradient: has_bias && !one_in(rng, 4),
    };

    let is_packed = !one_in(rng, 3);
    let order = pick(rng, &[[0, 1, 2, 3], [0, 2, 1, 3]]);
    let mut tensors = Vec::new();
    let mut add = |rng: &mut Rng, name, dtype, shape: &[usize], is_input| {
        let desc = match is_packed {
            true if shape.len() == 4 => TensorDesc::ordered(dtype, shape, &order),
            true => TensorDesc::new(dtype, shape),
            false => view(rng, dtype, shape, is_input),
        };
        desc.map(|desc| tensors.push((name, desc)))
    };
    for (name, gradient, heads, tokens, size) in [
        ("q", "dq", heads, queries, head_size),
        ("k", "dk", key_heads, keys, head_size),
        ("v", "dv", key_heads, keys, value_size),
        ("dy", "y", heads, queries, value_size),
    ] {
        add(rng, name, dtype, &[batch, heads, tokens, size], true)?;
        add(rng, gradient, dtype, &[batch, heads, tokens, size], false)?;
    }
    add(rng, "lse", DType::F32, &[batch, heads, queries], false)?;
    add(rng, "max_score", DType::F32, &[batch, heads, queries], false)?;
    if settings.dropout && rng.bool() {
        add(rng, "counter", DType::U64, &[2], true)?;
    }
    let broadcast = |rng: &mut Rng| {
        let shape = [batch, heads, queries, keys].map(|length| if one_in(rng, 3) { 1 } else { length });
        shape[pick(rng, &[0, 0, 0, 1, 2, 3])..].to_vec()
    };
    if one_in(rng, 3) {
        let shape = broadcast(rng);
        add(rng, "mask", DType::U8, &shape, true)?;
    }
    if has_bias {
        let shape = broadcast(rng);
        let dtype = pick(rng, &[dtype, DType::F32]);
        add(rng, "bias", dtype, &shape, true)?;
        add(rng, "dbias", dtype, &shape, false)?;
    }
    for name in ["query_lengths", "key_lengths"] {
        let dtype = pick(rng, &[DType::I32, DType::I64]);
        if one_in(rng, 4) {
            add(rng, name, dtype, &[batch], true)?;
        }
    }

    if !settings.pass.is_backward() && dtype != DType::F32 && one_in(rng, 3) {
        let input = pick(rng, &[DType::F8E4M3, DType::F8E5M2]);
        for name in SCALES {
            let shape = [batch, key_heads].map(|length| if rng.bool() { 1 } else { length });
            if let Some(shape) = shape.get(rng.usize(..3)..).filter(|shape| !shape.is_empty()) {
                add(rng, name, DType::F32, shape, true)?;
            }
        }
        for (_, desc) in tensors.iter_mut().filter(|(name, _)| ["q", "k", "v"].contains(name)) {
            *desc = desc.with_dtype(input)?;
        }
    }

    let mut case = Case::new(Attention::build(&settings, &Tensors::from_iter(tensors))?);
    if one_in(rng, 3) {
        case.scalars.set("scale", pick(rng, &[3.0, -1.0, 0.25]) / (head_size as f64).sqrt())?;
    }
    if settings.dropout {
        case.scalars.set("rate", pick(rng, &[0.0, 0.1, 0.1, 0.5, 0.5, 1.0]))?;
        case.scalars.set("seed", rng.u64(..))?;
        case.scalars.set("offset", rng.u64(..))?;
    }
    Ok(case)
}
