//! Puts the source of some of candle-transformers' models into two modules. In the second, each model gains one line,
//! which makes `candle_nn` mean `oxidnn_candle`.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const MODELS: [&str; 2] = ["resnet", "mobilenetv4"];

/// Where Cargo has unpacked candle-transformers.
fn source_folder() -> Result<PathBuf, Box<dyn Error>> {
    let output = Command::new(env::var("CARGO")?).args(["metadata", "--format-version=1"]).output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|package| package["name"] == "candle-transformers");
    let manifest = package.and_then(|package| package["manifest_path"].as_str());
    Ok(Path::new(manifest.ok_or("Cargo must know candle-transformers")?).with_file_name("src"))
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../Cargo.lock");
    let folder = source_folder()?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for (module, import) in [("stock", ""), ("ours", "use oxidnn_candle as candle_nn;")] {
        let mut code = String::new();
        for model in MODELS {
            let source = fs::read_to_string(folder.join(format!("models/{model}.rs")))?;
            writeln!(code, "pub mod {model} {{\n{source}\n{import}\n}}")?;
        }
        fs::write(out.join(format!("{module}.rs")), code)?;
    }
    Ok(())
}
