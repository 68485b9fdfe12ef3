//! The `oxidnn` command.

fn main() -> std::process::ExitCode {
    oxidnn_cli::run(std::env::args_os()).into()
}
