//! Prints the public API of the crate `oxidnn`, one item a line, given the folder of its workspace's rustdoc JSON.
//!
//! The `public-api` crate lists and renders the items. This program adds what that cannot do: it follows the re-exports
//! into the inner crates, and it leaves out module paths, so that moving a type is no change.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::path::{Path, PathBuf};

use public_api::PublicItem;
use rustdoc_types::{Crate, Id, Item, ItemEnum};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// One crate's documentation, and its public items.
struct Listing {
    docs: Crate,
    items: Vec<PublicItem>,
}

impl Listing {
    fn read(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(format!("{name}.json"));
        let text = std::fs::read_to_string(&path).map_err(|why| format!("cannot read {}: {why}", path.display()))?;
        let docs = serde_json::from_str(&text).map_err(|why| {
            let format = rustdoc_types::FORMAT_VERSION;
            format!("{} is not in rustdoc's format {format} ({why}); update .ci/rust-api/Cargo.toml", path.display())
        })?;
        let api = public_api::Builder::from_rustdoc_json(&path).omit_blanket_impls(true).build()?;
        Ok(Self { docs, items: api.into_items().collect() })
    }

    /// Adds the item `id` and all that belongs to it to `entries`, under the name that `oxidnn` exports it by.
    fn collect(&self, id: Id, name: &str, entries: &mut BTreeSet<String>) {
        let mut pending = Vec::from_iter(self.items.iter().find(|item| item.id() == id));
        while let Some(item) = pending.pop() {
            let mut members = Vec::from_iter(self.items.iter().filter(|member| member.parent_id() == Some(item.id())));
            if let ItemEnum::Impl(block) = &self.docs.index[&item.id()].inner {
                match block.trait_.as_ref().map(|path| path.path.as_str()) {
                    // How the methods are spread over blocks does not matter.
                    None => {
                        pending.extend(members);
                        continue;
                    }
                    // Rust adds to the traits that it implements by itself, so only those that programs rely on count.
                    Some("Send" | "Sync") if !block.is_negative => {}
                    Some("StructuralPartialEq") => continue,
                    Some(_) if block.is_synthetic => continue,
                    // The trait fixes the methods' signatures.
                    Some(_) => members.retain(|it| !matches!(self.docs.index[&it.id()].inner, ItemEnum::Function(_))),
                }
            }
            entries.insert(format!("{name}: {}", render(item)));
            pending.extend(members);
        }
    }
}

/// Renders an item without its modules' names, and without the `(_)` that stands for a private field.
fn render(item: &PublicItem) -> String {
    let mut tokens = item.tokens().map(|token| token.text()).peekable();
    let mut text = String::new();
    while let Some(token) = tokens.next() {
        let is_module = token.starts_with(char::is_lowercase) && tokens.next_if_eq(&"::").is_some();
        if !is_module {
            text += token;
        }
    }
    text.trim_end_matches("(_)").to_owned()
}

/// The public items of a module, with each glob replaced by what it re-exports.
fn exports(docs: &Crate, module: Id) -> Result<Vec<&Item>> {
    let Some(ItemEnum::Module(module)) = docs.index.get(&module).map(|item| &item.inner) else {
        return Err("a glob must re-export a module of the crate itself".into());
    };
    let mut items = Vec::new();
    for item in module.items.iter().map(|id| &docs.index[id]) {
        match &item.inner {
            ItemEnum::Use(glob) if glob.is_glob => items.extend(exports(docs, glob.id.ok_or("a glob of nothing")?)?),
            _ => items.push(item),
        }
    }
    Ok(items)
}

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: rust-api FOLDER")?);
    let top = Listing::read(&folder, "oxidnn")?;
    let mut inner_crates = HashMap::new();
    let mut entries = BTreeSet::new();
    for item in exports(&top.docs, top.docs.root)? {
        let (name, id) = match &item.inner {
            ItemEnum::Use(export) => (export.name.as_str(), export.id.ok_or("a re-export of a primitive")?),
            _ => (item.name.as_deref().unwrap_or_default(), item.id),
        };
        if top.docs.index.contains_key(&id) {
            top.collect(id, name, &mut entries);
            continue;
        }
        let path = &top.docs.paths[&id].path;
        let owner = &path[0];
        if !owner.starts_with("oxidnn") {
            entries.insert(format!("{name}: pub use {owner}::{name}"));
            continue;
        }
        if !inner_crates.contains_key(owner) {
            inner_crates.insert(owner, Listing::read(&folder, owner)?);
        }
        let inner = &inner_crates[owner];
        let definition = inner.docs.paths.iter().find(|(_, summary)| summary.path == *path);
        let (&id, _) = definition.ok_or_else(|| format!("{owner} does not document {name}"))?;
        inner.collect(id, name, &mut entries);
    }
    for entry in entries {
        println!("{entry}");
    }
    Ok(())
}
