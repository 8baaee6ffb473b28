//! `record`

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flate2::Compression;
use flate2::write::GzEncoder;
use numasteer_linux::tuning::{Root, facts};
use numasteer_model::protocol::Request;
use numasteer_model::recording::{Aliases, Frame, Header, Line, Surveys};
use numasteer_model::status::Status;
use numasteer_model::text::printable;
use numasteer_model::{Bytes, ClusterName};
use serde::Serialize;
use tempfile::NamedTempFile;

use super::file::LARGEST_FILE;
use super::watch::{self, EVERY_CLUSTER, Watch};
use crate::failure::BadInput;
use crate::live::client;
use crate::{CommonOptions, output};

#[derive(clap::Args)]
pub struct Args {
    /// How long to record; Ctrl-C ends it early and keeps the file
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = watch::duration)]
    duration: Duration,
    /// A new file
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Put numbers in place of the names of clusters, databases, roles and applications
    #[arg(long)]
    no_names: bool,
}

#[derive(Default, Serialize)]
struct Recorded {
    output: PathBuf,
    observations: u64,
    /// Those that the daemon had dropped by the time they were asked for.
    missed: u64,
    clusters: usize,
    bytes: Bytes,
    /// Why it is shorter than was asked.
    ended_early: Option<String>,
}

/// Nobody else can read it: it tells who uses which database, and how much.
struct Output {
    file: GzEncoder<BufWriter<NamedTempFile>>,
    aliases: Option<Aliases>,
}

pub fn run(args: &Args, options: &CommonOptions) -> Result<()> {
    watch::require_live_host(options)?;
    if args.output.symlink_metadata().is_ok() {
        bail!(BadInput(format!("{} exists already; give a new file", args.output.display())));
    }
    let mut file = Output::create(args)?;
    let running = client::ask_if_running::<Status>(options, Request::Status)?;
    let mut watch = Watch::begin(options, running.is_none().then_some(EVERY_CLUSTER))?;
    let duration = humantime::format_duration(args.duration);
    let _ = writeln!(std::io::stderr(), "recording for {duration}; Ctrl-C ends it");
    let mut recorded = Recorded { output: args.output.clone(), ..Recorded::default() };
    let is_wanted = |name: &ClusterName| options.cluster.as_ref().is_none_or(|only| only == name);
    let followed = watch.follow(args.duration, |mut frame, mut surveys| {
        frame.observation.clusters.retain(|name, _| is_wanted(name));
        frame.policy.clusters.retain(|name, _| is_wanted(name));
        frame.decisions.retain(|decision| is_wanted(&decision.cluster));
        surveys.retain(|name, _| is_wanted(name));
        recorded.clusters = recorded.clusters.max(frame.observation.clusters.len());
        file.add(frame, surveys)?;
        recorded.observations += 1;
        if file.size()?.0 > LARGEST_FILE.0 / 8 * 7 {
            bail!("a recording may be at most {} long", LARGEST_FILE.human());
        }
        Ok(())
    });
    recorded.missed = watch.missed;
    drop(watch);
    if recorded.clusters == 0 {
        followed?;
        bail!("no cluster ran that could be observed, so nothing was saved");
    }
    recorded.ended_early = followed.err().map(|why| format!("{why:#}"));
    recorded.bytes = file
        .finish(recorded.observations, &args.output)
        .with_context(|| args.output.display().to_string())?;
    Ok(output::show(options, &recorded, text)?)
}

impl Output {
    fn create(Args { output, no_names, .. }: &Args) -> Result<Self> {
        let dir = output.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let draft = NamedTempFile::new_in(dir).with_context(|| output.display().to_string())?;
        let file = GzEncoder::new(BufWriter::new(draft), Compression::default());
        let mut file = Self { file, aliases: no_names.then(Aliases::default) };
        file.write(&Header::new(
            env!("CARGO_PKG_VERSION"),
            facts::read(&Root::live())?,
            !no_names,
        ))?;
        Ok(file)
    }

    fn add(&mut self, mut frame: Frame, mut surveys: Surveys) -> Result<()> {
        if let Some(aliases) = &mut self.aliases {
            aliases.hide_names(&mut frame);
            aliases.hide_names_in(&mut surveys);
        }
        self.write(&frame.into_line(surveys))
    }

    fn size(&self) -> Result<Bytes> {
        Ok(Bytes(self.file.get_ref().get_ref().as_file().metadata()?.len()))
    }

    fn finish(mut self, frames: u64, output: &Path) -> Result<Bytes> {
        self.write(&Line::End { frames })?;
        let draft = self.file.finish()?.into_inner().map_err(|error| error.into_error())?;
        draft.as_file().sync_all()?;
        Ok(Bytes(draft.persist_noclobber(output)?.metadata()?.len()))
    }

    fn write(&mut self, line: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(line)?;
        line.push(b'\n');
        Ok(self.file.write_all(&line)?)
    }
}

fn text(
    Recorded { output, observations, missed, clusters, bytes, ended_early }: &Recorded,
) -> String {
    let plural = if *clusters == 1 { "" } else { "s" };
    let lines = [
        Some(format!(
            "saved {observations} observations of {clusters} cluster{plural} in {} ({})",
            output.display(),
            bytes.human()
        )),
        (*missed > 0)
            .then(|| format!("note: {missed} more were missed, since this command fell behind")),
        ended_early.as_ref().map(|why| format!("note: it ended early: {why}")),
    ];
    lines.into_iter().flatten().map(|line| printable(&line) + "\n").collect()
}
