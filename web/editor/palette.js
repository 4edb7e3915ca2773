/** The same colors as in Layout Preview. */
export const PALETTE = ["#ff6b6b", "#4dabf7", "#ffd43b", "#69db7c", "#da77f2", "#ffa94d", "#3bc9db", "#f783ac"];

export const getRegionColor = (index) => PALETTE[index % PALETTE.length];
