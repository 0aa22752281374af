//! Results as Markdown.

use crate::results::{Record, Spread};
use crate::workload::{GB, Phase};

/// A column's heading, and its cell for a record. A column without cells is left out.
type Column = (&'static str, fn(&Record) -> Option<String>);

const COLUMNS: [Column; 14] = [
    ("Row", |it| it.workload.row.map(|row| format!("{row:?}"))),
    ("Workload", |it| Some(escape(&format!("{}, {}", it.subject(), it.workload.describe())))),
    ("pi2, tok/s", |it| Some(spread(it.pi2_tok_s()))),
    ("Peer", |it| Some(escape(&it.rival()))),
    ("Peer, tok/s", |it| Some(spread(it.peer_tok_s()))),
    ("Ratio", |it| Some(spread(it.ratio()))),
    ("In memory, tok/s", |it| it.bounded(|_, bound| Some(bound.resident_tok_s)).map(figure)),
    ("Disk, GB/s", |it| it.bounded(|_, bound| Some(bound.read_bytes_s / GB)).map(figure)),
    ("MB a token", megabytes),
    ("First token, s", first_token),
    ("P50 / P90 / P99, ms", percentiles),
    ("Hit rate", |it| percent(it, "hit_rate")),
    ("I/O wait", |it| percent(it, "io_wait_share")),
    ("Peak RSS, GB", peak),
];

pub fn markdown(records: &[Record]) -> String {
    let used = |(_, cell): &&Column| records.iter().any(|record| cell(record).is_some());
    let columns = Vec::from_iter(COLUMNS.iter().filter(used));
    let line = |cell: &dyn Fn(&Column) -> String| {
        format!("| {} |\n", Vec::from_iter(columns.iter().map(|it| cell(it))).join(" | "))
    };
    let mut text = line(&|(heading, _)| heading.to_string()) + &line(&|_| "---".to_owned());
    for record in records {
        text += &line(&|(_, cell)| cell(record).unwrap_or_default());
    }

    let mut settings = Vec::from_iter(records.iter().map(|it| {
        let Record { threads, cpu, peer, peer_commit, .. } = it;
        let pairs = it.pairs.len();
        let cpu = if cpu.is_empty() { String::new() } else { format!(" of {cpu}") };
        escape(format!("{pairs} pairs on {threads} threads{cpu}, {peer} {peer_commit}").trim_end())
    }));
    settings.sort();
    settings.dedup();
    format!("{text}\nMedians, with the least and the most in brackets: {}.\n", settings.join("; "))
}

fn first_token(record: &Record) -> Option<String> {
    let (tokens, ms) = match (record.first_token, record.workload.phase) {
        (Some(first), _) => (first.prompt_tokens, first.ms),
        (None, Phase::Prefill) => {
            (record.workload.tokens, record.reported("time_to_first_token_ms")?.median)
        }
        (None, Phase::Decode) => return None,
    };
    Some(format!("{} after {tokens}", figure(ms / 1e3)))
}

fn megabytes(record: &Record) -> Option<String> {
    let read = record.bounded(|pair, _| {
        let [bytes, tokens] = ["flash_bytes", "decode_tokens"].map(|key| pair.report.get(key));
        Some(bytes?.as_f64()? / tokens?.as_f64()?)
    })?;
    let allowed = record.bounded(|_, bound| Some(bound.allowed_bytes))?;
    Some(format!("{} of {} allowed", figure(read / 1e6), figure(allowed / 1e6)))
}

fn percentiles(record: &Record) -> Option<String> {
    let time = |percent| Some(figure(record.reported(&format!("latency_p{percent}_ms"))?.median));
    Some([time(50)?, time(90)?, time(99)?].join(" / "))
}

fn percent(record: &Record, key: &str) -> Option<String> {
    Some(format!("{:.1}%", 100.0 * record.reported(key)?.median))
}

fn peak(record: &Record) -> Option<String> {
    let peak = record.reported("peak_rss_bytes")?.most;
    let over = record.workload.budget.is_some_and(|budget| peak > budget as f64);
    Some(figure(peak / GB) + if over { ", over budget" } else { "" })
}

fn spread(Spread { least, median, most }: Spread) -> String {
    format!("{} ({}–{})", figure(median), figure(least), figure(most))
}

/// Three significant digits, and at most three decimals.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

/// Replaces what neither a table's line nor XML can hold.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
}

fn escape(text: &str) -> String {
    let escaped = |c| "\\|<>&[]*_`~$".contains(c).then_some('\\').into_iter().chain([c]);
    printable(text).chars().flat_map(escaped).collect()
}
