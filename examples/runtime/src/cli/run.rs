//! `pi2 run`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::generate::{Generator, OVERFLOW, PROMPT_BYTES, Sample, SamplingArgs, too_long};
use super::open::{count, samples};
use super::{LoadArgs, Loader, ModelArgs, Report, Stop, note, print};
use crate::spec::Spec;
use crate::text::{self, Message};

pub(super) const MAX_TOKENS: usize = 512;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write at most N tokens
    #[arg(short = 'n', long, value_name = "N", default_value_t = MAX_TOKENS, value_parser = count)]
    max_tokens: usize,
    /// Write N answers side by side, which share the prompt and the reads
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = samples)]
    samples: usize,
    /// Read the prompt from a file
    #[arg(short, long, value_name = "FILE", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// Instructions that come before the prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Skip the chat template, and let the prompt hold special tokens
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    loading: LoadArgs,
    /// The prompt; without it, or as `-`, standard input is read
    #[arg(help_heading = None)]
    prompt: Option<String>,
}

impl Args {
    fn prompt(&self) -> Result<String> {
        let mut text = match (&self.file, self.prompt.as_deref()) {
            (Some(path), _) => {
                let read = || text::read_from(File::open(path)?, PROMPT_BYTES);
                read().with_context(|| format!("cannot read {}", path.display()))?
            }
            (None, None) if io::stdin().is_terminal() => {
                return Err(Stop::Usage("give a prompt, or use `pi2 chat`").into());
            }
            (None, None | Some("-")) => {
                text::read_from(io::stdin(), PROMPT_BYTES).context("cannot read standard input")?
            }
            (None, Some(prompt)) => return Ok(prompt.to_owned()),
        };
        // The newline that ends a file is no part of what it says.
        text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
        Ok(text)
    }
}

/// The default context for so many tokens of `prompt` and of `answer`.
pub(super) fn context_for(spec: &Spec, prompt: usize, answer: usize) -> usize {
    let needed = if spec.encoder.is_some() { prompt.max(answer) } else { prompt + answer - 1 };
    needed.min(spec.context)
}

pub(super) fn run(args: &Args, loader: &dyn Loader) -> Result<()> {
    let text = args.prompt()?;
    super::cache::retrying(|| answer(args, loader, &text))
}

fn answer(args: &Args, loader: &dyn Loader, text: &str) -> Result<()> {
    let mut file = args.model.open()?;
    let (mut tokenizer, spec) = (file.tokenizer()?, file.spec());
    tokenizer.stop_after(args.model.ctx.unwrap_or(spec.context) + OVERFLOW);

    let chat = !args.raw && (tokenizer.has_chat_template() || args.system.is_some());
    let prompt = if chat {
        let system = args.system.iter().map(Message::system);
        tokenizer.encode_chat(&system.chain([Message::user(text)]).collect::<Vec<_>>())?
    } else if args.raw {
        tokenizer.encode_raw(text)?
    } else {
        tokenizer.encode_plain(text)?
    };
    ensure!(!prompt.is_empty() && (args.raw || !text.is_empty()), "the prompt is empty");

    let context = args.model.ctx.unwrap_or(context_for(spec, prompt.len(), args.max_tokens));
    ensure!(prompt.len() <= context, "the prompt {}", too_long(prompt.len(), context, spec));
    let (answers, shared) =
        (chat || spec.encoder.is_some(), spec.encoder.map_or(prompt.len(), |_| 0));
    let new_decoder = || match answers {
        true => tokenizer.decoder(),
        false => tokenizer.continuation_decoder(),
    };
    let options = args.model.options(spec, context, prompt.len())?.samples(args.samples, shared);
    let mut generator =
        Generator::new(args.loading.load(&args.model, loader, file, options)?, &args.sampling);

    let (mut decoder, mut written) = (new_decoder(), String::new());
    let answer = generator.answer(&tokenizer, &prompt, args.max_tokens, |token| {
        let piece = decoder.push(token);
        if !args.model.json {
            print(&piece)?;
        }
        written += &piece;
        Ok(())
    });
    if !args.model.json && !written.is_empty() && !written.ends_with('\n') {
        print("\n")?;
    }
    let answer = answer?;
    let mut samples = Vec::new();
    for (index, Sample { tokens, ending }) in answer.samples.iter().enumerate() {
        let (mut decoder, mut text) = (new_decoder(), String::new());
        tokens.iter().for_each(|&token| text += &decoder.push(token));
        if index > 0 && !args.model.json {
            print(&format!("---\n{}\n", text.strip_suffix('\n').unwrap_or(&text)))?;
        }
        ending.remark(&generator.model).into_iter().for_each(|remark| note(format!("[{remark}]")));
        samples.push(json!({ "text": text, "tokens": tokens, "ending": ending }));
    }

    let mut report = Report::default();
    report.set("text", written);
    report.set("samples", samples);
    report.answer(&answer);
    report.finish(&mut generator.model, &args.model)
}
