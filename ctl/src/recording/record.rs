//! `record`

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flate2::Compression;
use flate2::write::GzEncoder;
use numasteer_linux::tuning::{Root, facts};
use numasteer_model::protocol::{Call, Frames, Request, Status};
use numasteer_model::recording::{Aliases, Frame, Header, Line};
use numasteer_model::text::printable;
use numasteer_model::{Bytes, ClusterName};
use serde::Serialize;
use tempfile::NamedTempFile;

use super::replay::LARGEST_FILE;
use crate::failure::BadInput;
use crate::live::client;
use crate::measure::interrupt::Interrupt;
use crate::measure::own_daemon::OwnDaemon;
use crate::{CommonOptions, output};

const WATCH_ALL: &str = "version: 1\nclusters: all\nplacement: {strategy: off}\n";
const ASK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// How long to record; Ctrl-C ends it early and keeps the file
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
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
struct Tape {
    file: GzEncoder<BufWriter<NamedTempFile>>,
    aliases: Option<Aliases>,
}

fn duration(text: &str) -> Result<Duration, String> {
    let text = if text.parse::<u32>().is_ok() { format!("{text}s") } else { text.into() };
    let duration = humantime::parse_duration(&text).map_err(|error| error.to_string())?;
    let sensible = Duration::from_secs(1)..=Duration::from_secs(86_400);
    sensible.contains(&duration).then_some(duration).ok_or_else(|| "give 1s to 24h".into())
}

pub fn run(args: &Args, options: &CommonOptions) -> Result<()> {
    if options.root.is_some() {
        bail!(BadInput("only the live host can be recorded: leave out --root".into()));
    } else if args.output.symlink_metadata().is_ok() {
        bail!(BadInput(format!("{} exists already; give a new file", args.output.display())));
    }
    let (interrupt, mut tape) = (Interrupt::watch()?, Tape::create(args)?);
    let (scratch, running) =
        (tempfile::tempdir()?, client::ask_if_running::<Status>(options, Request::Status)?);
    let start = || OwnDaemon::start(scratch.path().join("state"), WATCH_ALL, true, &interrupt);
    let own = running.is_none().then(start).transpose()?;
    let socket = own.as_ref().map_or(options.socket.clone(), OwnDaemon::socket);
    let mut recorded = Recorded { output: args.output.clone(), ..Recorded::default() };
    let followed = follow(
        &socket,
        args.duration,
        options.cluster.as_ref(),
        &interrupt,
        &mut tape,
        &mut recorded,
    );
    drop(own);
    if recorded.clusters == 0 {
        followed?;
        bail!("no cluster ran that could be observed, so nothing was saved");
    }
    recorded.ended_early = followed.err().map(|why| format!("{why:#}"));
    recorded.bytes = tape
        .finish(recorded.observations, &args.output)
        .with_context(|| args.output.display().to_string())?;
    Ok(output::show(options, &recorded, text)?)
}

fn follow(
    socket: &Path,
    duration: Duration,
    only: Option<&ClusterName>,
    interrupt: &Interrupt,
    tape: &mut Tape,
    recorded: &mut Recorded,
) -> Result<()> {
    let ask = |from| {
        client::send::<Frames>(socket, &Call::Observations { from })?
            .ok_or_else(|| client::not_running(socket))
    };
    let (mut from, end) = (ask(None)?.next, Instant::now() + duration);
    let mut last_at = Duration::ZERO;
    let _ = writeln!(
        std::io::stderr(),
        "recording for {}; Ctrl-C ends it",
        humantime::format_duration(duration)
    );
    while Instant::now() < end {
        interrupt.wait_for(ASK_EVERY, || Ok(None::<()>))?;
        let Frames { frames, next } = ask(Some(from))?;
        let new =
            next.checked_sub(from).filter(|_| frames.iter().all(|it| it.observation.at >= last_at));
        recorded.missed +=
            new.context("the daemon was restarted")?.saturating_sub(frames.len() as u64);
        from = next;
        for mut frame in frames {
            let is_wanted = |name: &ClusterName| only.is_none_or(|only| only == name);
            frame.observation.clusters.retain(|name, _| is_wanted(name));
            frame.policy.clusters.retain(|name, _| is_wanted(name));
            frame.decisions.retain(|decision| is_wanted(&decision.cluster));
            (recorded.clusters, last_at) =
                (recorded.clusters.max(frame.observation.clusters.len()), frame.observation.at);
            tape.add(frame)?;
            recorded.observations += 1;
        }
        if tape.size()?.0 > LARGEST_FILE.0 / 8 * 7 {
            bail!("a recording may be at most {} long", LARGEST_FILE.human());
        }
    }
    Ok(())
}

impl Tape {
    fn create(Args { output, no_names, .. }: &Args) -> Result<Self> {
        let dir = output.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let draft = NamedTempFile::new_in(dir).with_context(|| output.display().to_string())?;
        let file = GzEncoder::new(BufWriter::new(draft), Compression::default());
        let mut tape = Self { file, aliases: no_names.then(Aliases::default) };
        tape.write(&Header::new(
            env!("CARGO_PKG_VERSION"),
            facts::read(&Root::live())?,
            !no_names,
        ))?;
        Ok(tape)
    }

    fn add(&mut self, mut frame: Frame) -> Result<()> {
        self.aliases.iter_mut().for_each(|aliases| aliases.hide_names(&mut frame));
        self.write(&Line::Frame(Box::new(frame)))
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
