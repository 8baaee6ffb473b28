//! Writes both programs' man pages and shell completions under a prefix such as `usr/share`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

fn main() -> anyhow::Result<()> {
    let share = std::env::args_os().nth(1).map(PathBuf::from);
    let share = share.ok_or_else(|| anyhow::anyhow!("usage: manuals DIR"))?;
    for (command, section) in [(numasteerd::Cli::command(), 8), (numasteerctl::Cli::command(), 1)] {
        let name = command.get_name().to_owned();
        for (shell, path) in [
            (Shell::Bash, format!("bash-completion/completions/{name}")),
            (Shell::Zsh, format!("zsh/vendor-completions/_{name}")),
            (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        ] {
            let mut file = create(&share.join(path))?;
            clap_complete::generate(shell, &mut command.clone(), &name, &mut file);
        }
        let mut command = command.disable_help_subcommand(true);
        command.build();
        write_pages(&command, section, &share.join(format!("man/man{section}")))?;
    }
    Ok(())
}

fn write_pages(command: &Command, section: u8, dir: &Path) -> anyhow::Result<()> {
    let source = concat!("numasteer ", env!("CARGO_PKG_VERSION"));
    let page = Man::new(command.clone()).section(section.to_string()).source(source);
    page.render(&mut create(&dir.join(page.get_filename()))?)?;
    command.get_subcommands().try_for_each(|inner| write_pages(inner, section, dir))
}

fn create(path: &Path) -> std::io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    File::create(path)
}
