//! Lets a plain `cargo build` link on macOS, where Python's symbols must be declared to come from the host.

fn main() {
    pyo3_build_config::add_extension_module_link_args();
}
