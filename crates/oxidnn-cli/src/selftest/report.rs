//! The file of `oxidnn selftest --report`: all that a bug report needs.

use std::env::consts::{ARCH, OS};
use std::path::Path;

use oxidnn_backends::Platform;
use oxidnn_core::device::{Device, Target};
use oxidnn_core::plan::stored_verdicts;

use crate::output::Format;
use crate::{Failure, Result};

const TITLE: &str = "oxidnn selftest report";
const FORMAT: Format = Format { name: "a report of oxidnn's selftest", recognises: |head| head.starts_with(TITLE) };

/// The file is written again with each line, so that it shows how far a run came that ended in a GPU fault.
pub struct Report<'a> {
    path: Option<&'a Path>,
    lines: Vec<String>,
}

impl<'a> Report<'a> {
    /// Fails now, rather than after the run, if the report cannot go to `path`.
    pub fn new(path: Option<&'a Path>) -> Result<Self> {
        path.map(|path| FORMAT.check(path)).transpose()?;
        let words = Vec::from_iter(std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()));
        let lines = vec![
            TITLE.into(),
            format!("version: {} on {OS}, {ARCH}", env!("CARGO_PKG_VERSION")),
            format!("command: oxidnn {}", words.join(" ")),
        ];
        Ok(Self { path, lines })
    }

    /// Adds the device, its compiler and the verdicts of its self-checks.
    pub fn describe(&mut self, device: &Device) -> Result<()> {
        if self.path.is_none() {
            return Ok(());
        }
        self.lines.push(format!("device: {device}"));
        if let (Target::Gpu(gpu), Some(platform)) = (device.target(), Platform::of(device.name())) {
            self.lines.push(format!(
                "limits: waves of {}, {} KiB of shared memory, {} KiB of L2, {:.0} MHz",
                gpu.warp,
                gpu.shared_bytes >> 10,
                gpu.l2_bytes >> 10,
                gpu.clock_mhz
            ));
            let compiler = platform.compiler(device.name().ordinal());
            self.lines.push(format!("compiler: {}", compiler.unwrap_or_else(|why| why.to_string())));
        }
        let verdicts = device.cache_dir().and_then(|folder| stored_verdicts(folder).ok()).unwrap_or_default();
        self.lines.extend(verdicts.iter().map(|verdict| format!("self-check {verdict}")));
        self.save_progress()
    }

    /// Prints a line, and adds it.
    pub fn say(&mut self, line: String) -> Result<()> {
        say!("{line}");
        self.lines.push(line);
        self.save_progress()
    }

    /// Writes the whole report, with the reason if the run stopped early. A mistake in the flags leaves the file alone.
    pub fn finish(mut self, outcome: &Result<()>) -> Result<()> {
        match outcome {
            Err(Failure::Usage(_)) => return Ok(()),
            Err(failure) if !failure.message().is_empty() => self.lines.push(format!("error: {}", failure.message())),
            _ => {}
        }
        self.save()
    }

    /// A pipe gets only the whole report.
    fn save_progress(&self) -> Result<()> {
        if self.path.is_some_and(|path| path.is_file() || !path.exists()) { self.save() } else { Ok(()) }
    }

    fn save(&self) -> Result<()> {
        self.path.map_or(Ok(()), |path| FORMAT.write(path, &(self.lines.join("\n") + "\n")))
    }
}
