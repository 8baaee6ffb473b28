//! Comparing the end of a copy's WAL with its primary's.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::Stdio;

use numasteer_linux::Context;
use numasteer_model::Bytes;
use numasteer_model::standby::Lsn;
use numasteer_model::standby::lineage::{self, Doubt, Position};
use numasteer_postgres::{Error, Result};

use super::{Primary, contents};

/// Why the copy in `data_dir` may have commits that `primary` lacks.
pub fn doubt(data_dir: &Path, primary: &Primary) -> Result<Option<Doubt>> {
    let (owner, size) = (&primary.server.owner, primary.segment_size);
    let (ours, theirs) = (data_dir.join("pg_wal"), primary.server.data_dir.join("pg_wal"));
    let (segment, end) = last_record(&ours, primary)?;
    let now = primary.position()?;
    let length = end.beyond(segment.lsn).min(size);
    owner.acting(|| {
        let name = segment.segment_name(size);
        let bytes = read_start(&ours.join(&name), length)?;
        let on_its_timeline = Position { timeline: now.timeline, ..segment }.segment_name(size);
        let original = [format!("{name}.partial"), name, on_its_timeline]
            .iter()
            .find_map(|name| read_start(&theirs.join(name), length).ok());
        let history = theirs.join(format!("{:08X}.history", now.timeline));
        let history = read_start(&history, Bytes::mib(1)).unwrap_or_default();
        Ok(lineage::doubt(
            Position { lsn: end, ..segment },
            now,
            &String::from_utf8_lossy(&history),
            original.map(|original| original == bytes),
        ))
    })?
}

/// The segment in which the last whole record begins, and a position at or just before its end.
fn last_record(dir: &Path, primary: &Primary) -> Result<(Position, Lsn)> {
    let (server, size) = (&primary.server, primary.segment_size);
    let segments = server.owner.acting(|| written_segments(dir, size))??;
    for segment in segments.iter().rev() {
        let last = segments.iter().rfind(|it| it.timeline == segment.timeline).unwrap_or(segment);
        let mut dump = server.owner.command(server.bin_dir.join("pg_waldump"));
        dump.env("LC_ALL", "C").arg("--path").arg(dir);
        dump.args([segment, last].map(|it| it.segment_name(size)));
        // It ends with an error where the WAL ends.
        dump.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = dump.spawn().at(dump.get_program())?;
        let lines = child.stdout.take().into_iter().flat_map(|it| BufReader::new(it).split(b'\n'));
        let ends = lines.map_while(std::io::Result::ok);
        let end = ends.filter_map(|line| end_of_record(&String::from_utf8_lossy(&line))).last();
        if child.wait().at(dump.get_program())?.code().is_none() {
            return Err(Error::Refused("pg_waldump was killed".into()));
        }
        if let Some(end) = end {
            return Ok((*segment, end));
        }
    }
    Err(Error::Refused(format!("pg_waldump finds no record in {}", dir.display())))
}

/// In order. A file that has been recycled for later use still has its old address in its header.
fn written_segments(dir: &Path, size: Bytes) -> Result<Vec<Position>> {
    let written = |entry: fs::DirEntry| {
        let start = Position::of_segment(entry.file_name().to_str()?, size)?;
        let header = read_start(&entry.path(), Bytes(16)).ok()?;
        (header.get(8..)? == start.lsn.0.to_ne_bytes()).then_some(start)
    };
    let mut segments: Vec<_> = fs::read_dir(dir).at(dir)?.flatten().filter_map(written).collect();
    segments.sort_by_key(|it| (it.timeline, it.lsn));
    Ok(segments)
}

/// From `rmgr: Heap len (rec/tot): 59/ 59, tx: 731, lsn: 0/03000060, prev …`. Page headers within
/// the record are not counted.
fn end_of_record(line: &str) -> Option<Lsn> {
    let after = |label| line.strip_prefix("rmgr: ")?.split_once(label)?.1.split(',').next();
    let length: u64 = after("(rec/tot):")?.split_once('/')?.1.trim().parse().ok()?;
    Some(Lsn(Lsn::parse(after("lsn: ")?)?.0 + length))
}

fn read_start(path: &Path, length: Bytes) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    contents::open(path)?.take(length.0).read_to_end(&mut bytes).at(path)?;
    Ok(bytes)
}
