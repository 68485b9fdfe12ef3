//! The tables that `oxidnn calibrate` has fitted, in the cache folder. A file holds a table's text.

use std::path::Path;

use xxhash_rust::xxh3::xxh3_128;

use super::CostTable;
use crate::device::{Device, Target};
use crate::gpu::GpuInfo;
use crate::staged_file::StagedFile;
use crate::store::Store;
use crate::{Result, unavailable};

fn file_name(target: &Target) -> String {
    format!("{:032x}", xxh3_128(target.kind().as_bytes()))
}

/// The target of `gpu`, with the prices that were stored for its kind. A damaged file leaves the shipped ones.
pub(crate) fn calibrated(gpu: &GpuInfo, cache_dir: Option<&Path>) -> Target {
    let shipped = Target::Gpu(gpu.clone());
    let stored = cache_dir.and_then(|root| String::from_utf8(Store::costs(root).read(&file_name(&shipped))?).ok());
    match stored.and_then(|text| shipped.costs().clone().updated(&text).ok()) {
        Some(table) => Target::Gpu(GpuInfo { costs: table.into(), ..gpu.clone() }),
        None => shipped,
    }
}

impl CostTable {
    /// Makes this the table of every device like `device` that is opened with its cache folder from now on.
    pub fn store(&self, device: &Device) -> Result<()> {
        let root = device.cache_dir().ok_or_else(|| unavailable("the cache folder", "set OXIDNN_CACHE_DIR"))?;
        let staged = Store::costs(root).stage(&file_name(device.target()), self.to_string().as_bytes());
        staged.and_then(StagedFile::commit).map_err(|why| unavailable("the cache folder", why))
    }
}
