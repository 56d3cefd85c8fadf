/** Finding and adding the `%%cudacheck` line in a cell's source. */

const MAGIC = "%%cudacheck";
/** Blank lines, comments and other cell magics, then ours with its flags. */
const HEADER = /^((?:[ \t]*(?:(?:#|%%).*)?\r?\n)*?)([ \t]*%%cudacheck)(?=\s|$)(.*)\r?\n?/;

export interface Edit {
  header: string;
  /** How many characters at the start of the source give way to it. */
  replaces: number;
}

export function hasMagic(source: string): boolean {
  return HEADER.test(source);
}

/** The edit after which the cell has the magic once. It never reaches the code, or drops a flag. */
export function magicEdit(source: string, replay: boolean): Edit | null {
  const [old = "", above = "", magic = MAGIC, flags = ""] = HEADER.exec(source) ?? [];
  const added = replay && !/^[^#]*\s--replay(\s|$)/.test(flags) ? " --replay" : "";
  const line = `${magic}${added}${flags}\n`;
  // Below a comment, IPython does not see a cell magic.
  const header = above.trimStart().startsWith("#") ? line + above : above + line;
  return header === old ? null : { header, replaces: old.length };
}
