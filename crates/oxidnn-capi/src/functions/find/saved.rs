//! The stored form of a solution: a line that names the format, and then JSON.
//!
//! Users keep these, so the fields of every type in them are fixed. A change needs a new version, and a reader for each
//! old one.

use super::solution::Solution;
use crate::functions::prelude::*;

const HEADER: &[u8] = b"oxidnn solution 1\n";

pub fn save(solution: &Solution) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(solution).map_err(|error| Failure::new(Status::InternalError, error))?;
    // JSON has no infinity, which a clamp's bound may be.
    require(parse(&json).is_ok(), "a saved problem's parameters", "finite", "one that is not")?;
    Ok([HEADER, &json].concat())
}

pub fn load(data: &[u8]) -> Result<Solution> {
    let foreign = || Failure::new(Status::VersionMismatch, "the data does not start with \"oxidnn solution 1\"");
    parse(data.strip_prefix(HEADER).ok_or_else(foreign)?)
}

fn parse(json: &[u8]) -> Result<Solution> {
    serde_json::from_slice(json).map_err(|error| bad("the data", "a whole saved solution", error))
}

/// Each tensor as its id, its type, its lengths and its strides.
pub mod tensors {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::*;

    type Tensors = Vec<(TensorArgumentId, TensorDesc)>;

    pub fn serialize<S: Serializer>(tensors: &Tensors, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(tensors.iter().map(|(id, desc)| (id, DataType::of(desc), desc.shape(), desc.strides())))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Tensors, D::Error> {
        let checked = |(id, data_type, shape, strides): (_, DataType, Vec<usize>, Vec<usize>)| {
            let dtype = data_type.dtype().map_err(|_| Error::custom("an fp8 tensor"))?;
            Ok((id, TensorDesc::strided(dtype, &shape, &strides).map_err(Error::custom)?))
        };
        Vec::deserialize(deserializer)?.into_iter().map(checked).collect()
    }
}

/// The files are as the first release wrote them, with every kind of problem among them.
#[test]
fn stored_solutions_load_with_nothing_lost() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
    for name in ["convolution", "softmax", "chain"] {
        let stored = std::fs::read(folder.join(format!("{name}-1.solution"))).unwrap();
        assert!(load(&stored).and_then(|solution| save(&solution)).is_ok_and(|again| again == stored), "{name}");
    }
}
