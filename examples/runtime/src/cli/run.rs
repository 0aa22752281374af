//! `pi2 run`.

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::generate::{
    Generator, OVERFLOW, PROMPT_BYTES, Sample, SamplingArgs, TEXT_COPIES, too_long,
    unknown_characters,
};
use super::open::{count, samples};
use super::spool::List;
use super::{LearnedArgs, LoadArgs, Loader, ModelArgs, Report, Stop, note, piped, print};
use crate::model::Budget;
use crate::size::Size;
use crate::spec::Spec;
use crate::text::{Blocks, Message, Tokenizer};

/// A prompt of this size fits in the margin of any budget.
const SHORT_PROMPT: u64 = 256 << 10;

pub(super) const MAX_TOKENS: usize = 512;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write at most N tokens
    #[arg(short = 'n', long, value_name = "N", default_value_t = MAX_TOKENS, value_parser = count)]
    max_tokens: usize,
    /// Write N answers side by side, which share the prompt and the reads
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = samples)]
    samples: usize,
    /// Read the prompt, or the rest of it, from a file
    #[arg(short, long, value_name = "FILE")]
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
    #[command(flatten)]
    learned: LearnedArgs,
    /// The prompt, to which piped text is added; without it, or as `-`, standard input is read
    #[arg(help_heading = None)]
    prompt: Option<String>,
}

/// A text that is still to be read, and its name.
type Unread = (Blocks<Box<dyn Read>>, String);

/// The prompt is read once, though a damaged pack makes the command start again.
struct Input {
    sources: Cell<Vec<Unread>>,
    text: OnceCell<String>,
}

fn source(name: &str, open: impl FnOnce() -> io::Result<Box<dyn Read>>) -> Result<Unread> {
    let blocks = open().map_err(Into::into).and_then(Blocks::new);
    Ok((blocks.with_context(|| format!("cannot read {name}"))?, name.to_owned()))
}

fn standard_input() -> Result<Unread> {
    source("standard input", || Ok(Box::new(io::stdin())))
}

impl Args {
    fn argument(&self) -> Option<&str> {
        self.prompt.as_deref().filter(|&prompt| prompt != "-")
    }

    fn needs_standard_input(&self) -> bool {
        self.prompt.as_deref().map_or(self.file.is_none(), |prompt| prompt == "-")
    }

    /// Opens the texts that were asked for, so that a mistake shows before any conversion.
    fn sources(&self) -> Result<Vec<Unread>> {
        if self.prompt.is_none() && self.file.is_none() && io::stdin().is_terminal() {
            return Err(Stop::Usage("give a prompt, or use `pi2 chat`").into());
        }
        let file = self
            .file
            .iter()
            .map(|path| source(&path.display().to_string(), || Ok(Box::new(File::open(path)?))));
        file.chain(self.needs_standard_input().then(standard_input)).collect()
    }

    /// The argument, the file and standard input, with an empty line between them. It stops
    /// reading soon after `most` bytes.
    fn text(&self, mut sources: Vec<Unread>, most: usize) -> Result<String> {
        if !self.needs_standard_input() && piped::has_text(self.file.as_deref()) {
            sources.push(standard_input()?);
        }
        let mut text = self.argument().unwrap_or_default().to_owned();
        for (blocks, name) in sources {
            let before = text.len();
            for block in blocks {
                text += &block.with_context(|| format!("cannot read {name}"))?;
                if text.len() > most {
                    return Ok(text);
                }
            }
            // The newline that ends a file is no part of what it says.
            text.truncate(
                before + text[before..].strip_suffix('\n').unwrap_or(&text[before..]).len(),
            );
            if 0 < before && before < text.len() {
                text.insert_str(before, "\n\n");
            }
        }
        Ok(text)
    }

    /// Reads and encodes the prompt, within the memory budget.
    fn encode(&self, input: &Input, tokenizer: &mut Tokenizer, spec: &Spec) -> Result<Vec<u32>> {
        let context = self.model.ctx.unwrap_or(spec.context);
        // Half is for the text and its ids, and half for the tokenizer.
        let room = Budget::room(self.model.memory) / 2;
        let most = (room / (2 * TEXT_COPIES)).clamp(SHORT_PROMPT, PROMPT_BYTES);
        tokenizer.work_within(room);
        tokenizer.stop_after(context + OVERFLOW);
        let text = match input.text.get() {
            Some(text) => text,
            None => {
                let text = self.text(input.sources.take(), most as usize)?;
                input.text.get_or_init(|| text)
            }
        };
        let whole = text.len() as u64 <= most;
        if !whole && most == PROMPT_BYTES {
            bail!("the prompt is over the limit of {}; use a part of it", Size(most));
        }
        let alone =
            if self.raw { tokenizer.encode_prompt(text) } else { tokenizer.encode_plain(text) }?;
        if alone.len() > context && (!whole || alone.len() >= context + OVERFLOW) {
            bail!("the prompt has at least {}", too_long(alone.len(), context, spec));
        }
        ensure!(
            whole,
            "the prompt is over {}, which is too much for the memory; shorten it or raise --memory",
            Size(most)
        );
        ensure!(!alone.is_empty() && self.raw || !text.is_empty(), "the prompt is empty");
        if !self.uses_template(tokenizer) {
            return Ok(alone);
        }
        let system = self.system.iter().map(Message::system);
        tokenizer.encode_chat(&system.chain([Message::user(text)]).collect::<Vec<_>>())
    }

    fn uses_template(&self, tokenizer: &Tokenizer) -> bool {
        !self.raw && (tokenizer.has_chat_template() || self.system.is_some())
    }
}

/// The default context for so many tokens of `prompt` and of `answer`.
pub(super) fn context_for(spec: &Spec, prompt: usize, answer: usize) -> usize {
    let needed = if spec.encoder.is_some() { prompt.max(answer) } else { prompt + answer - 1 };
    needed.min(spec.context)
}

pub(super) fn run(args: &Args, loader: &dyn Loader) -> Result<()> {
    let input = Input { sources: args.sources()?.into(), text: OnceCell::new() };
    super::cache::retrying(|| answer(args, loader, &input))
}

fn answer(args: &Args, loader: &dyn Loader, input: &Input) -> Result<()> {
    let mut file = args.model.open(loader.is_accelerated())?;
    let (mut tokenizer, spec) = (file.tokenizer()?, file.spec());
    let prompt = args.encode(input, &mut tokenizer, spec)?;
    let (chat, unknown) = (args.uses_template(&tokenizer), unknown_characters(&tokenizer));
    ensure!(!prompt.is_empty(), "the prompt is empty");

    let context = args.model.ctx.unwrap_or(context_for(spec, prompt.len(), args.max_tokens));
    ensure!(prompt.len() <= context, "the prompt has {}", too_long(prompt.len(), context, spec));
    let (answers, shared) =
        (chat || spec.encoder.is_some(), spec.encoder.map_or(prompt.len(), |_| 0));
    let new_decoder = || match answers {
        true => tokenizer.decoder(),
        false => tokenizer.continuation_decoder(),
    };
    let options = args.model.options(spec, context, prompt.len())?.samples(args.samples, shared);
    let mut generator =
        Generator::new(args.loading.load(&args.model, loader, file, options)?, &args.sampling);
    args.learned.restore(&mut generator.model)?;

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
    args.learned.save(&mut generator.model);
    let answer = answer?;
    let mut samples = List::default();
    for (index, Sample { tokens, ending }) in answer.samples.iter().enumerate() {
        let (mut decoder, mut text) = (new_decoder(), String::new());
        tokens.iter().for_each(|&token| text += &decoder.push(token));
        if index > 0 && !args.model.json {
            print(&format!("---\n{}\n", text.strip_suffix('\n').unwrap_or(&text)))?;
        }
        ending.remark(&generator.model).into_iter().for_each(|remark| note(format!("[{remark}]")));
        if args.model.json {
            samples.push(&json!({ "text": text, "tokens": tokens, "ending": ending }))?;
        }
    }

    let mut report = Report::default();
    report.set("text", written);
    report.set("unknown_characters", unknown);
    report.set_list("samples", samples);
    report.answer(&answer);
    report.finish(&mut generator.model, &args.model)
}
