//! Compiled kernels on disk: one checksummed file each, written by rename.
//!
//! A file is `MAGIC`, the XXH3-128 of the image (little-endian), then the image. Whatever goes wrong is a miss.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

/// Ends in the format's version.
const MAGIC: &[u8] = b"oxidnn kernel 1\n";

pub(super) struct DiskCache {
    folder: PathBuf,
}

impl DiskCache {
    pub fn new(root: &Path, arch: &str) -> Self {
        Self { folder: root.join("kernels").join(arch) }
    }

    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        let file = std::fs::read(self.folder.join(name)).ok()?;
        let (checksum, image) = file.strip_prefix(MAGIC)?.split_first_chunk()?;
        (u128::from_le_bytes(*checksum) == xxh3_128(image)).then(|| image.to_vec())
    }

    pub fn write(&self, name: &str, image: &[u8]) {
        if let Err(error) = self.try_write(name, image) {
            tracing::warn!(folder = %self.folder.display(), %error, "cannot store a compiled kernel");
        }
    }

    fn try_write(&self, name: &str, image: &[u8]) -> io::Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        // Made as an ordinary file, not a private one, so that a warmed cache can be shared.
        let mut file = tempfile::Builder::new().make_in(&self.folder, |path| std::fs::File::create_new(path))?;
        file.write_all(&[MAGIC, &xxh3_128(image).to_le_bytes(), image].concat())?;
        file.persist(self.folder.join(name))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_a_miss_and_is_mended_by_the_next_write() {
        let root = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(root.path(), "sm_90a");
        assert_eq!(cache.read("k"), None);
        cache.write("k", b"image");
        let whole = std::fs::read(cache.folder.join("k")).unwrap();
        for at in 0..whole.len() {
            let mut garbled = whole.clone();
            garbled[at] ^= 1;
            for damaged in [&whole[..at], &garbled] {
                std::fs::write(cache.folder.join("k"), damaged).unwrap();
                assert_eq!(cache.read("k"), None);
            }
        }
        cache.write("k", b"image");
        assert_eq!(cache.read("k").unwrap(), b"image");
    }

    #[test]
    fn an_unwritable_folder_is_a_miss() {
        let not_a_folder = tempfile::NamedTempFile::new().unwrap();
        let cache = DiskCache::new(not_a_folder.path(), "sm_90a");
        cache.write("k", b"image");
        assert_eq!(cache.read("k"), None);
    }
}
