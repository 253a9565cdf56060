#include "graph/shapes/expression.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <limits>

#include "core/failure.h"

namespace pipefit::graph {
namespace {

constexpr std::size_t kMaxExpressionLength = 2000;    // Also bounds the parser's recursion.
constexpr double kMaxExactSize = 9007199254740992.0;  // 2^53

bool is_digit(char c) { return std::isdigit(static_cast<unsigned char>(c)) != 0; }
bool is_word_part(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.'; }

/// "batch-size" is a name that a person typed; SymPy puts spaces around a minus.
bool is_hyphenated_name(std::string_view text) {
  const auto hyphen = text.find('-');
  return hyphen != std::string_view::npos && hyphen > 0 && hyphen + 1 < text.size() && !is_digit(text[hyphen + 1]) &&
         std::ranges::all_of(text, [](char c) { return is_word_part(c) || c == '-'; });
}

/// Recursive descent over doubles, since `/` is true division until a floor rounds it.
class ExpressionParser {
 public:
  ExpressionParser(std::string_view text, const Dimensions& values) : rest_(text), values_(values) {}

  /// Nothing if the text is not an expression.
  std::optional<double> parse() {
    const double value = sum();
    return valid_ && at_end() ? std::optional(value) : std::nullopt;
  }

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

 private:
  bool at_end() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    return rest_.empty();
  }

  bool take(std::string_view token) {
    if (at_end() || !rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  static double modulo(double left, double right) { return left - (right * std::floor(left / right)); }

  double sum() {
    double value = product();
    while (true) {
      if (take("+")) {
        value += product();
      } else if (take("-")) {
        value -= product();
      } else {
        return value;
      }
    }
  }

  double product() {
    double value = power();
    while (true) {
      if (take("*")) {
        value *= power();
      } else if (take("//")) {
        value = std::floor(value / power());
      } else if (take("/")) {
        value /= power();
      } else if (take("%")) {
        value = modulo(value, power());
      } else {
        return value;
      }
    }
  }

  double power() {
    if (take("-")) return -power();
    const double base = atom();
    return take("**") ? std::pow(base, power()) : base;
  }

  double atom() {
    if (take("(")) {
      const double value = sum();
      valid_ = take(")") && valid_;
      return value;
    }
    const std::string word(rest_.begin(), std::ranges::find_if_not(rest_, is_word_part));
    rest_.remove_prefix(word.size());
    if (word.empty() || is_digit(word.front())) {
      char* end = nullptr;
      const double number = std::strtod(word.c_str(), &end);
      valid_ = valid_ && !word.empty() && *end == '\0';
      return number;
    }
    if (take("(")) return call(word);
    if (std::ranges::find(names_, word) == names_.end()) names_.push_back(word);
    const auto found = values_.find(word);
    return found != values_.end() ? static_cast<double>(found->second) : 1.0;
  }

  double call(std::string name) {
    std::vector<double> arguments{sum()};
    while (take(",")) arguments.push_back(sum());
    valid_ = take(")") && valid_;
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    const double first = arguments.front();
    const double last = arguments.back();
    if (name == "min") return std::ranges::min(arguments);
    if (name == "max") return std::ranges::max(arguments);
    if (name == "floor" || name == "floortoint") return std::floor(first);
    if (name == "ceiling" || name == "ceil" || name == "ceiltoint") return std::ceil(first);
    if (name == "trunctoint") return std::trunc(first);
    if (name == "tofloat") return first;
    if (name == "mod" || name == "pythonmod") return modulo(first, last);
    if (name == "floordiv" || name == "cleandiv") return std::floor(first / last);
    if (name == "ceildiv") return std::ceil(first / last);
    if (name == "inttruediv" || name == "floattruediv") return first / last;
    valid_ = false;
    return first;
  }

  std::string_view rest_;
  const Dimensions& values_;
  std::vector<std::string> names_;
  bool valid_ = true;
};

}  // namespace

Evaluation evaluate_dimension(std::string_view text, const Dimensions& values) {
  const std::string whole(text);
  if (const auto found = values.find(whole); found != values.end()) return {found->second, {whole}};

  ExpressionParser parser(text, values);
  const auto result = text.size() <= kMaxExpressionLength ? parser.parse() : std::nullopt;
  if (!result || (parser.names().empty() && *result < 0)) return {std::nullopt, {whole}};
  if (!std::ranges::all_of(parser.names(), [&](const std::string& name) { return values.contains(name); })) {
    return {std::nullopt, is_hyphenated_name(text) ? std::vector{whole} : parser.names()};
  }
  if (std::isnan(*result) || *result < 0 || *result > kMaxExactSize) {
    throw failure("impossible_dimension", {text, *result});
  }
  return {static_cast<std::int64_t>(*result), parser.names()};
}

}  // namespace pipefit::graph
