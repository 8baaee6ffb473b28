//! Saved sweeps, and `bench report`.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::bail;
use numasteer_model::analysis::sweep::{Findings, ReadError, Sweep};
use serde::Serialize;

use super::render;
use crate::failure::BadInput;
use crate::save::{directory_of, holds_other_than, save, save_page};
use crate::{CommonOptions, output};

const LARGEST_RESULT: u64 = 64 << 20;
const MODE: u32 = 0o644;

#[derive(clap::Args)]
#[group(id = "report")]
pub struct Args {
    /// A result that `bench sweep` saved
    result: PathBuf,
    /// Also write the page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// A sweep's JSON. Reading it back ignores the findings, and draws them again.
#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    sweep: &'a Sweep,
    findings: Vec<Findings>,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    let not_one = || BadInput(format!("{}: {}", args.result.display(), ReadError::NotASweep));
    let sweep = load(&args.result)?.ok_or_else(not_one)?;
    if let Some(page) = &args.html {
        save_page(page, &render::page::page(&sweep)?, MODE)?;
    }
    show(&sweep, options)?;
    Ok(ExitCode::SUCCESS)
}

/// `None` if the file holds something else.
pub fn load(path: &Path) -> anyhow::Result<Option<Sweep>> {
    let bad = |why: &dyn std::fmt::Display| BadInput(format!("{}: {why}", path.display()));
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST_RESULT).read_to_end(&mut bytes));
    read.map_err(|error| bad(&error))?;
    match Sweep::from_json(&String::from_utf8_lossy(&bytes)) {
        Ok(sweep) => Ok(Some(sweep)),
        Err(ReadError::NotASweep) => Ok(None),
        Err(error) => bail!(bad(&error)),
    }
}

pub fn show(sweep: &Sweep, options: &CommonOptions) -> std::io::Result<()> {
    let document = Document { sweep, findings: sweep.findings() };
    output::show(options, &document, |document| render::sweep::text(sweep, &document.findings))
}

/// Where a sweep goes: its JSON, and the page beside it.
pub struct Destination {
    pub json: PathBuf,
    pub page: PathBuf,
}

impl Destination {
    /// Fails now, not after minutes of measuring.
    pub fn check(json: PathBuf) -> anyhow::Result<Self> {
        let page = json.with_extension("html");
        if json == page
            || json.file_name().is_none()
            || fs::metadata(&json).is_ok_and(|is| !is.is_file())
        {
            bail!(BadInput(format!("{}: name a file such as sweep.json", json.display())));
        }
        let is_result = || load(&json).is_ok_and(|sweep| sweep.is_some());
        let other = [
            (&json, fs::metadata(&json).is_ok_and(|it| it.len() > 0) && !is_result()),
            (&page, holds_other_than(&page, &format!("<title>{}", render::page::TITLE))),
        ];
        if let Some((file, _)) = other.into_iter().find(|(_, is_other)| *is_other) {
            let file = file.display();
            bail!(BadInput(format!("{file} exists and is not a sweep's: give another --output")));
        }
        let dir = directory_of(&json);
        tempfile::tempfile_in(dir)
            .map_err(|why| BadInput(format!("cannot save in {}: {why}", dir.display())))?;
        Ok(Self { json, page })
    }

    pub fn save(&self, sweep: &Sweep) -> anyhow::Result<()> {
        let document = Document { sweep, findings: sweep.findings() };
        save(&self.json, &serde_json::to_vec_pretty(&document)?, MODE)?;
        save(&self.page, render::page::page(sweep)?.as_bytes(), MODE)
    }
}
