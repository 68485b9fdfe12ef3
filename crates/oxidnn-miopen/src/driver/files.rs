//! Input files: raw elements in the tensor's memory order and type, with no header.

use std::path::Path;

use oxidnn_core::device::Device;
use oxidnn_core::plan::Operand;

use crate::{Failure, Result};

fn unreadable(path: &Path, error: std::io::Error) -> Failure {
    Failure::Usage(format!("cannot read the data file {}: {error}", path.display()))
}

/// Fails unless the file holds exactly the operand. A longer one is as likely a mistake as a shorter.
pub fn check_size(path: &Path, Operand { name, desc, .. }: &Operand) -> Result<()> {
    let metadata = std::fs::metadata(path).map_err(|error| unreadable(path, error))?;
    match (metadata.len(), desc.span_bytes() as u64) {
        _ if !metadata.is_file() => Err(unreadable(path, std::io::Error::other("it is not a regular file"))),
        (size, needed) if size == needed => Ok(()),
        (size, needed) => {
            let fault = if size < needed { "short" } else { "long" };
            Err(Failure::Usage(format!(
                "the data file {} is too {fault}: it has {size} bytes, and {name} ({desc}) takes {needed}",
                path.display()
            )))
        }
    }
}

/// The whole file, if the host has room for it.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    Device::ensure_host_room(std::fs::metadata(path).map_or(0, |metadata| metadata.len() as usize))?;
    std::fs::read(path).map_err(|error| unreadable(path, error))
}
